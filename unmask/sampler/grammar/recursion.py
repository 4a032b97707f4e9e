"""Keeps an answer from beginning a value that a schema's `$ref` would make endless.

llguidance drops a subschema that nothing fits, but takes any `$ref` on trust. So it is asked about each target with the
doubtful references cut out. A target that some value fits even then is no longer doubtful, and so on.
"""

import json
from typing import Any

from unmask.sampler.grammar.graph import reachable
from unmask.sampler.grammar.limits import may_begin, schema_matcher
from unmask.sampler.grammar.subschemas import LISTED, NAMED, Schema, as_list, subschemas, target

# The keywords that say where a subschema is, or hold or name others that lie elsewhere.
_PLACING = {"$defs", "definitions", "$id", "id", "$anchor", "$schema", "$ref"}
_COMBINING = {"allOf", "anyOf", "oneOf", "patternProperties"}  # These can apply several schemas to one value.


def cut_endless(root: Schema, nodes: list[Schema]) -> None:
    """Changes the subschemas in place, and not what is valid. Raises a `ValueError` if the root itself is endless."""
    names = {str(node["$id"]): node for node in nodes if "$id" in node}
    names |= {f"#{node['$anchor']}": node for node in nodes if "$anchor" in node}
    found = ((node, names.get(str(node["$ref"])) or target(node["$ref"], root)) for node in nodes if "$ref" in node)
    links = [(node, goal) for node, goal in found if isinstance(goal, dict)]
    target_of = {id(node): str(id(goal)) for node, goal in links}
    targets = {str(id(goal)): goal for _, goal in [(None, root), *links]}
    needs, doubtful = _needs(targets, target_of), set(targets)
    while doubtful := _still_doubtful(doubtful, needs):
        copies = {name: _copy(schema, target_of, doubtful) for name, schema in targets.items()}
        asked = {name: copies.pop(name) for name in targets if name in doubtful}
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


def _needs(targets: dict[str, Schema], target_of: dict[int, str]) -> dict[str, set[str]]:
    """For each target, those that have to end for it to end too.

    They are the ones that it refers to. But if it combines a reference with another schema, that may require a part
    which the reference leaves optional, so they are all that it leads to.
    """

    def referred(schema: Schema) -> set[str]:
        return {target_of[id(node)] for node in subschemas(schema, skipping=_PLACING) if id(node) in target_of}

    def combines(node: Schema) -> bool:
        has_others = "$ref" in node and bool(node.keys() - _PLACING)
        return has_others or (not _COMBINING.isdisjoint(node) and bool(referred(node)))

    direct = {name: referred(schema) for name, schema in targets.items()}
    combining = (name for name, schema in targets.items() if any(map(combines, subschemas(schema, skipping=_PLACING))))
    return direct | {name: set(reachable(direct[name], direct.__getitem__)) for name in combining}


def _still_doubtful(doubtful: set[str], needs: dict[str, set[str]]) -> set[str]:
    """Leaves out the targets that need no doubtful one, so that a long chain takes no question for each link."""
    while plain := {name for name in doubtful if doubtful.isdisjoint(needs[name])}:
        doubtful = doubtful - plain
    return doubtful


def _copy(schema: Any, target_of: dict[int, str], cut: set[str]) -> Any:
    """A copy without definitions, which refers to each target by its name, and is false where that is one to `cut`."""
    if isinstance(schema, list):
        return [_copy(each, target_of, cut) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if (name := target_of.get(id(schema))) in cut:
        return False
    copy = {keyword: value for keyword, value in schema.items() if keyword not in _PLACING}
    for keyword in copy.keys() & NAMED:
        copy[keyword] = {key: _copy(child, target_of, cut) for key, child in copy[keyword].items()}
    for keyword in copy.keys() & LISTED:
        copy[keyword] = _copy(copy[keyword], target_of, cut)
    return copy | {"$ref": f"#/$defs/{name}"} if name else copy
