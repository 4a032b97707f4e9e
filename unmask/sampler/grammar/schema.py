"""Checks a JSON schema for what llguidance would let pass but not enforce, and sets how its JSON is written."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

MAX_WHITESPACE = 64  # characters in a row between JSON's tokens, or a weak model could write them for ever
MAX_SUBSCHEMAS = 2048
MAX_REFS = 256
EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties")
_INWARDS = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
# Under the `$schema` of an earlier draft, llguidance would ignore these.
_LATER = {"const", "contains", "propertyNames", "if", "prefixItems", "dependentRequired", "dependentSchemas"}
_LATER |= {"unevaluatedItems", "unevaluatedProperties"}
# llguidance's formats allow the year 0, 29 February of any year, and a second 60 in any minute.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"(([1-9]...|0[1-9]..|00[1-9].|000[1-9])-([^0].-..|0[^2]-..|02-([^2].|2[^9]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_REAL = {"date": f"^{_DAY}$", "date-time": f"^{_DAY}.{{7}}[0-5].*$", "time": "^.{6}[0-5].*$"}
_MAX_HOSTNAME = 253  # characters; llguidance limits only each label
_OFTEN_ESCAPED = re.compile(r"[^ -~]|[<>&']")
_STRING = re.compile(r'("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")(\s*:)?')

Schema = dict[str, Any]


@dataclass(slots=True)
class Keys:
    """The keys of objects that allow other keys too. llguidance takes one with `\\u` escapes for such another."""

    names: set[str] = field(default_factory=set)

    def disguised(self, text: str) -> str | None:
        """A key of this JSON that may have slipped past its schema in that way."""
        for spelling, is_key in _STRING.findall(text) if self.names and "\\u" in text else ():
            if is_key and "\\u" in spelling:
                key = json.loads(spelling)
                if spelling != json.dumps(key, ensure_ascii=False) and key in self.names:
                    return spelling
        return None


def enforceable(root: Any, compact: bool, keys: Keys) -> Schema:
    """Changes the schema in place, and adds to `keys`. Raises a `ValueError` that names the keyword."""
    root = {} if root is True else root
    if not isinstance(root, dict):
        raise ValueError("a schema must be an object")
    nodes = list(_subschemas(root))
    if len(nodes) > MAX_SUBSCHEMAS:
        raise ValueError(f"it is too large: it has more than {MAX_SUBSCHEMAS:,} subschemas")
    if len({str(node["$ref"]) for node in nodes if "$ref" in node}) > MAX_REFS:
        raise ValueError(f"it is too large: $ref has more than {MAX_REFS} targets")
    for node in nodes:
        _check(node)
        if not _LATER.isdisjoint(node):
            root.pop("$schema", None)
    if not _is_finite(root, nodes):
        raise ValueError("it is unsatisfiable: $ref makes every value contain another")
    spacing = {"whitespace_flexible": False} if compact else {"whitespace_pattern": rf"[ \t\n\r]{{1,{MAX_WHITESPACE}}}"}
    return root | {"x-guidance": spacing | _escapes(nodes, keys)}


def _escapes(nodes: list[Schema], keys: Keys) -> Schema:
    """llguidance allows `\\u` in all strings or in none. It is off if a key that JSON's writers escape could hide.

    To turn it off for every key would reject valid values under most schemas, so the others go to `keys`.
    """
    extensible = [node for node in nodes if node.get("additionalProperties") is not False]
    names = {name for node in extensible for name in (*node.get("properties", ()), *_required(node))}
    if any(node.get("patternProperties") for node in extensible) or any(map(_OFTEN_ESCAPED.search, names)):
        return {"json_allowed_escapes": 'nrbtf\\"'}
    keys.names |= names
    return {"json_allow_general_unicode_escapes": True}


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Each one once, and before those that it holds."""
    nodes, seen = [root], {id(root)}
    for node in nodes:
        yield node
        for keyword, child in _children(node, root):
            if not isinstance(child, dict | bool):
                raise ValueError(f"{keyword} holds something that is not a schema")
            if isinstance(child, dict) and id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)


def _children(node: Schema, root: Schema) -> Iterator[tuple[str, Any]]:
    for keyword, value in node.items():
        if keyword in _NAMED:
            if not isinstance(value, dict):
                raise ValueError(f"{keyword} must be an object")
            yield from ((keyword, child) for child in value.values())
        elif keyword in _LISTED:
            yield from ((keyword, child) for child in _as_list(value))
        elif keyword == "$ref":
            yield keyword, _target(value, root)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _target(reference: Any, root: Schema) -> Any:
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


def _check(node: Schema) -> None:
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    for keyword in ("enum", "type", "anyOf", "oneOf"):
        if node.get(keyword) == []:
            raise ValueError(f"it is unsatisfiable: {keyword} is empty")
    for keyword in node.keys() & {"const", "enum"}:
        if _has_inexact_number(node[keyword]):
            raise ValueError(f"{keyword} cannot be enforced with a number beyond 2**53")
    for keyword in node.keys() & _INWARDS.keys():
        if type(bound := node[keyword]) is int and EXACT_INTEGERS < abs(bound) < 1e308:
            node[keyword] = math.nextafter(bound, _INWARDS[keyword])
    if pattern := _REAL.get(str(node.get("format"))):
        node["allOf"] = [*_as_list(node.get("allOf", [])), {"pattern": pattern}]
    if node.get("format") == "hostname":
        node["allOf"] = [*_as_list(node.get("allOf", [])), {"maxLength": _MAX_HOSTNAME}]
    least = node.get("minProperties")
    if isinstance(least, int | float) and least > len(_required(node)) + 1:
        raise ValueError("minProperties cannot be enforced past one key that is not required, since keys could repeat")


def _required(node: Schema) -> set[str]:
    return set(map(str, _as_list(node.get("required", []))))


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > EXACT_INTEGERS


def _is_finite(root: Schema, nodes: list[Schema]) -> bool:
    """Whether some value ends the recursion. A subschema is found to have one once all that it needs have."""
    endless = {id(node): node for node in reversed(nodes)}

    def ends(child: Any) -> bool:
        return id(child) not in endless

    def may_end(node: Schema) -> bool:
        needed = [_target(node.get("$ref"), root), *_as_list(node.get("allOf"))]
        if node.get("type") == "object":
            needed += [node.get("properties", {}).get(name) for name in _required(node)]
        if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
            needed.append(node.get("items"))
        return all(map(ends, needed)) and all(any(map(ends, _as_list(node.get(way)))) for way in ("anyOf", "oneOf"))

    while found := [endless.pop(key) for key, node in list(endless.items()) if may_end(node)]:
        if any(node is root for node in found):
            return True
    return False
