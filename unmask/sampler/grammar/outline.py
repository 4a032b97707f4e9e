"""Works out from a JSON schema what an answer's `Place` has to remember."""

from collections import defaultdict
from typing import Any

from unmask.sampler.grammar.places import Matters, Outline
from unmask.sampler.grammar.subschemas import Schema, as_list, children, subschemas

_CONTAINERS = ("object", "array")
_OTHER_KEYS = ("additionalProperties", "patternProperties")
_NOT_THE_SAME_KEY = ("properties", *_OTHER_KEYS, "$defs", "definitions")


def outline_of(root: Any) -> Outline | None:
    """None if a value that has ended may decide what can follow it, as in a choice between two objects."""
    nodes = list(subschemas(root)) if isinstance(root, dict) else []
    if not nodes or any(_ties_values(node) or _hides_targets(node, root) for node in nodes):
        return None
    unlisted = _matters([child for node in nodes for way, child in children(node, root) if way in _OTHER_KEYS], root)
    by_name = defaultdict(list)
    for node in nodes:
        for name, child in node.get("properties", {}).items():
            by_name[name.encode()].append(child)
    # A key that one object lists may be an unlisted one in another.
    listed = {name: max(_matters(own, root), unlisted) for name, own in by_name.items()}
    return Outline(listed, unlisted, _matters([root], root))


def _matters(schemas: list[Any], root: Schema) -> Matters:
    """The most that these schemas ask of a string, in any branch and within any array."""
    nodes = [node for node in schemas if isinstance(node, dict)]
    seen = set(map(id, nodes))
    for node in nodes:
        for keyword, child in children(node, root):
            if keyword not in _NOT_THE_SAME_KEY and isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)
    keywords = {keyword for node in nodes for keyword in node}
    if keywords & {"pattern", "format", "enum", "const"}:
        return Matters.TEXT
    return Matters.LENGTH if keywords & {"minLength", "maxLength"} else Matters.NOTHING


def _ties_values(node: Schema) -> bool:
    if any(isinstance(value, dict | list) for value in (node.get("const"), *as_list(node.get("enum")))):
        return True
    return any(sum(map(_may_hold_values, as_list(node.get(way, [])))) > 1 for way in ("anyOf", "oneOf"))


def _may_hold_values(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return bool(schema)
    is_listed = "enum" in schema or "const" in schema
    return not is_listed and any(kind in _CONTAINERS for kind in as_list(schema.get("type", "object")))


def _hides_targets(node: Schema, root: Schema) -> bool:
    """Whether a `$ref` may lead somewhere else than `children` says."""
    has_own_base = node is not root and ("$id" in node or "id" in node)
    return has_own_base or any(way == "$ref" and child is True for way, child in children(node, root))
