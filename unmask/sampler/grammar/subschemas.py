"""Walks the subschemas of a JSON schema."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

NAMED = ("properties", "patternProperties", "$defs", "definitions")
LISTED = ("allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties")

Schema = dict[str, Any]


def subschemas(root: Schema, within: list[Any] | None = None, skipping: Collection[str] = ()) -> Iterator[Schema]:
    """Each one once, and before those that it holds. It starts at the root, or at the schemas `within` that."""
    nodes = [root] if within is None else [node for node in within if isinstance(node, dict)]
    seen = set(map(id, nodes))
    for node in nodes:
        yield node
        for keyword, child in children(node, root):
            if not isinstance(child, dict | bool):
                raise ValueError(f"{keyword} holds something that is not a schema")
            if isinstance(child, dict) and keyword not in skipping and id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)


def children(node: Schema, root: Schema) -> Iterator[tuple[str, Any]]:
    for keyword, value in node.items():
        if keyword in NAMED:
            if not isinstance(value, dict):
                raise ValueError(f"{keyword} must be an object")
            yield from ((keyword, child) for child in value.values())
        elif keyword in LISTED:
            yield from ((keyword, child) for child in as_list(value))
        elif keyword == "$ref":
            yield keyword, target(value, root)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def values_in(value: Any) -> Iterable[Any]:
    """The values that a JSON object or array holds. Any other value holds none."""
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def targets(root: Schema, nodes: list[Schema]) -> dict[int, Schema]:
    """Where each `$ref` leads, by the id of the subschema that has it."""
    names = {str(node["$id"]): node for node in nodes if "$id" in node}
    names |= {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}
    found = ((node, names.get(str(node["$ref"])) or target(node["$ref"], root)) for node in nodes if "$ref" in node)
    return {id(node): goal for node, goal in found if isinstance(goal, dict)}


def target(reference: Any, root: Schema) -> Any:
    """True unless it is a pointer from the root. llguidance resolves or refuses any other, and fetches none."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return True
    node: Any = root
    for part in unquote(reference).split("/")[1:]:
        try:
            node = node[int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return True
    return node
