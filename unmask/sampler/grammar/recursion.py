"""Keeps an answer from beginning a value that a schema's `$ref` would make endless.

llguidance drops a subschema that nothing fits, but takes any `$ref` on trust. So it is asked about each target with the
doubtful references cut out. A target that some value fits even then is no longer doubtful, and so on.
"""

import json
from collections.abc import Callable
from typing import Any

from unmask.sampler.grammar.limits import may_begin, schema_matcher
from unmask.sampler.grammar.subschemas import LISTED, NAMED, Schema, as_list, target

_PLACING = {"$defs", "definitions", "$id", "id", "$anchor", "$schema"}


def cut_endless(root: Schema, nodes: list[Schema]) -> None:
    """Changes the subschemas in place, and not what is valid. Raises a `ValueError` if the root itself is endless."""
    names = {str(node["$id"]): node for node in nodes if "$id" in node}
    names |= {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}
    found = ((node, names.get(str(node["$ref"])) or target(node["$ref"], root)) for node in nodes if "$ref" in node)
    links = [(node, goal) for node, goal in found if isinstance(goal, dict)]
    target_of = {id(node): str(id(goal)) for node, goal in links}
    targets = {str(id(goal)): goal for _, goal in [(None, root), *links]}
    doubtful = _recursive(targets, target_of)

    def linked(node: Schema) -> Schema | bool:
        name = target_of.get(id(node))
        return False if name in doubtful else node | {"$ref": f"#/$defs/{name}"} if name else node

    while doubtful:
        copies = {name: _copy(schema, linked) for name, schema in targets.items()}
        asked = {name: copies.pop(name) for name in doubtful}
        draft = {"$schema": root["$schema"]} if "$schema" in root else {}
        keys = schema_matcher(draft | {"properties": asked, "additionalProperties": False, "$defs": copies})
        if keys.is_error():  # The whole schema will be refused for it.
            return
        if not (ending := {name for name in doubtful if may_begin(keys, "{" + json.dumps(name))}):
            break
        doubtful -= ending
    if str(id(root)) in doubtful and not schema_matcher(root).is_error():
        raise ValueError("it is unsatisfiable: $ref makes every value contain another")
    for node in nodes:
        if target_of.get(id(node)) in doubtful:
            del node["$ref"]
            node["allOf"] = [*as_list(node.get("allOf", [])), False]


def _recursive(targets: dict[str, Schema], target_of: dict[int, str]) -> set[str]:
    """The targets that lead into a circle of references."""
    inner: dict[str, set[str | None]] = {name: set() for name in targets}
    for name, schema in targets.items():
        _copy(schema, lambda node: inner[name].add(target_of.get(id(node))) or node)  # noqa: B023
    left = set(targets)
    while plain := {name for name in left if left.isdisjoint(inner[name])}:
        left -= plain
    return left


def _copy(schema: Any, changed: Callable[[Schema], Schema | bool]) -> Any:
    """A copy with each subschema changed, and without definitions or the keywords that name a place."""
    if isinstance(schema, list):
        return [_copy(each, changed) for each in schema]
    if not isinstance(schema, dict) or not isinstance(schema := changed(schema), dict):
        return schema
    copy = {keyword: value for keyword, value in schema.items() if keyword not in _PLACING}
    for keyword in copy.keys() & NAMED:
        copy[keyword] = {name: _copy(child, changed) for name, child in copy[keyword].items()}
    return copy | {keyword: _copy(copy[keyword], changed) for keyword in copy.keys() & LISTED}
