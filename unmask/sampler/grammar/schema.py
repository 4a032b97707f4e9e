"""Checks a JSON schema for what llguidance would let pass but not enforce, and sets how its JSON is written."""

import json
import re
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from typing import Any

from unmask.sampler.grammar.numbers import is_misread, settle_bounds
from unmask.sampler.grammar.patterns import SHORT_ESCAPES, settle_patterns
from unmask.sampler.grammar.recursion import cut_endless
from unmask.sampler.grammar.subschemas import Schema, as_list, children, subschemas, values_in

MAX_WHITESPACE = 64  # characters in a row between JSON's tokens, or a weak model could write them for ever
MAX_SUBSCHEMAS = 2048
MAX_DEPTH = 120  # levels of JSON. llguidance reads only a few more
MAX_REFS = 256
MAX_OPTIONAL = 1000  # properties of one object. A mask's cost grows with the square of their number
MAX_COUNT = 20_000  # llguidance makes a rule for each item that an array or object may have

_COUNTS = ("minItems", "maxItems", "maxProperties")
_ANNOTATIONS = {"description": str, "title": str, "$comment": str, "examples": list}
# Under the `$schema` of an earlier draft, llguidance would ignore these.
_LATER = {"const", "contains", "propertyNames", "if", "prefixItems", "dependentRequired", "dependentSchemas"}
_LATER |= {"unevaluatedItems", "unevaluatedProperties"}
# llguidance's formats allow the year 0, 29 February of any year, and a second 60 in any minute.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = f"(([1-9]...|0[1-9]..|00[1-9].|000[1-9])-([^0].-..|0[^2]-..|02-([^2].|2[^9]))|(..{_FOURS}|{_FOURS}00)-02-29)"
_REAL = {"date": f"^{_DAY}$", "date-time": f"^{_DAY}.{{7}}[0-5].*$", "time": "^.{6}[0-5].*$"}
_MAX_HOSTNAME = 253  # characters; llguidance limits only each label
_OFTEN_ESCAPED = re.compile(r"[^ -~]|[<>&']")
# A control character that JSON has no short escape for, as itself or as an escape.
_CONTROL = re.compile(r"[\0-\7\v\x0e-\x1f\x7f]|\\(?:x|u00)(?i:0[0-7bef]|1.|7f)")
_CLASS = re.compile(r"\[(?:\\.|[^\]\\])*+\]?")


def without_annotations(root: Schema) -> Schema:
    """A copy without the descriptions, titles and examples, which do not change what is valid."""
    with suppress(ValueError, RecursionError):  # Such a schema is refused when it is compiled.
        root = deepcopy(root)
        for node in subschemas(root):
            _drop_annotations(node)
    return root


def enforceable(root: Any, compact: bool, keys: set[str]) -> Schema:
    """Changes the schema in place, and adds the keys that escapes could hide to `keys`.

    Raises a `ValueError` that names the keyword.
    """
    root = {} if root is True else root
    if not isinstance(root, dict):
        raise ValueError("a schema must be an object")
    _check_depth(root)
    nodes = list(subschemas(root))
    if len(nodes) > MAX_SUBSCHEMAS:
        ((keyword, _),) = Counter(keyword for node in nodes for keyword, _ in children(node, root)).most_common(1)
        raise ValueError(f"it is too large: it has more than {MAX_SUBSCHEMAS:,} subschemas, and {keyword} has the most")
    if len({str(node["$ref"]) for node in nodes if "$ref" in node}) > MAX_REFS:
        raise ValueError(f"it is too large: $ref has more than {MAX_REFS} targets")
    for node in nodes:
        _drop_annotations(node)
        _check(node)
        _tighten(node)
        if not _LATER.isdisjoint(node):
            root.pop("$schema", None)
    listed = dict.fromkeys(name for node in nodes for name in _names(node))
    settle_patterns(root, nodes, listed)
    cut_endless(root, nodes)
    spacing = {"whitespace_flexible": False} if compact else {"whitespace_pattern": rf"[ \t\n\r]{{1,{MAX_WHITESPACE}}}"}
    return root | {"x-guidance": spacing | _escapes(nodes, keys)}


def _escapes(nodes: list[Schema], keys: set[str]) -> Schema:
    """llguidance allows `\\u` in all strings or in none. It is off if a key that JSON's writers escape could hide.

    To turn it off for every key would reject valid values under most schemas, so the others go to `keys`.
    """
    extensible = [node for node in nodes if node.get("additionalProperties") is not False]
    names = {name for node in extensible for name in _names(node)}
    if any(node.get("patternProperties") for node in extensible) or any(map(_OFTEN_ESCAPED.search, names)):
        for node in nodes:
            _check_short_escapes(node)
        return SHORT_ESCAPES
    keys |= names
    return {"json_allow_general_unicode_escapes": True}


def _check_short_escapes(node: Schema) -> None:
    """Refuses a string that cannot be written without `\\u`, since llguidance would lead an answer up to it."""
    texts = {name: json.dumps(node.get(name), ensure_ascii=False) for name in ("const", "enum")}
    patterns = {"pattern": str(node.get("pattern")), "patternProperties": "|".join(node.get("patternProperties", ()))}
    for keyword, text in (texts | {name: _CLASS.sub("", pattern) for name, pattern in patterns.items()}).items():
        if _CONTROL.search(text.replace("\\\\", "")):
            raise ValueError(
                f"{keyword} cannot be enforced with a control character here; set additionalProperties to false in each"
                " object that has patternProperties, or a key with <, >, &, ' or a character beyond ASCII"
            )


def _drop_annotations(node: Schema) -> None:
    for keyword, kind in _ANNOTATIONS.items():
        if isinstance(node.get(keyword), kind):
            del node[keyword]


def _check_depth(root: Schema) -> None:
    level = list(root.items())  # the values at one depth, each with the root's keyword that it lies under
    for _ in range(MAX_DEPTH):
        level = [(keyword, inner) for keyword, value in level for inner in values_in(value)]
    if level:
        raise ValueError(f"{level[0][0]} is nested over {MAX_DEPTH} levels deep; move inner schemas to $defs")


def _check(node: Schema) -> None:
    """Refuses what llguidance would accept and then not enforce, or would refuse without naming the keyword."""
    for keyword in ("enum", "type", "anyOf", "oneOf"):
        if node.get(keyword) == []:
            raise ValueError(f"it is unsatisfiable: {keyword} is empty")
    for keyword in node.keys() & {"const", "enum"}:
        if is_misread(node[keyword]):
            raise ValueError(f"{keyword} cannot be enforced with a number beyond 2**53, or with one of so many digits")
    for keyword in _COUNTS:
        if isinstance(count := node.get(keyword), int | float) and count > MAX_COUNT:
            raise ValueError(f"it is too large: {keyword} is over {MAX_COUNT:,}")
    if len(node.get("properties", {}).keys() - _required(node)) > MAX_OPTIONAL:
        raise ValueError(f"it is too large: properties has more than {MAX_OPTIONAL:,} that are not required")
    least = node.get("minProperties")
    if isinstance(least, int | float) and least > len(_required(node)) + 1:
        raise ValueError("minProperties cannot be enforced past one key that is not required, since keys could repeat")


def _tighten(node: Schema) -> None:
    """Rewrites the keywords that llguidance would enforce only in part."""
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    also: list[Schema] = []
    if branches := settle_bounds(node):
        also.append({"anyOf": branches})
    if pattern := _REAL.get(str(node.get("format"))):
        also.append({"pattern": pattern})
    if node.get("format") == "hostname":
        also.append({"maxLength": _MAX_HOSTNAME})
    if also:
        node["allOf"] = [*as_list(node.get("allOf", [])), *also]


def _names(node: Schema) -> list[str]:
    return [*node.get("properties", ()), *sorted(_required(node))]


def _required(node: Schema) -> set[str]:
    return set(map(str, as_list(node.get("required", []))))
