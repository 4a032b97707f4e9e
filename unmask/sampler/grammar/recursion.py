"""Keeps an answer from beginning a value that a schema's `$ref` would make endless.

llguidance drops a subschema that nothing fits, but takes any `$ref` on trust. So it is asked about each target with the
doubtful references cut out. A target that some value fits even then is no longer doubtful, and so on.
"""

import json
from typing import Any

from unmask.sampler.grammar.graph import reachable
from unmask.sampler.grammar.limits import may_begin, schema_matcher
from unmask.sampler.grammar.subschemas import LISTED, NAMED, Schema, as_list, subschemas, targets

# The keywords that say where a subschema is, or hold or name others that lie elsewhere.
_PLACING = {"$defs", "definitions", "$id", "id", "$anchor", "$schema", "$ref"}


def cut_endless(root: Schema, nodes: list[Schema]) -> None:
    """Changes the subschemas in place, and not what is valid. Raises a `ValueError` if the root itself is endless."""
    links = targets(root, nodes)
    target_of = {link: str(id(goal)) for link, goal in links.items()}
    goals = {str(id(goal)): goal for goal in [root, *links.values()]}
    uses = {
        name: {target_of[id(node)] for node in subschemas(goal, skipping=_PLACING) if id(node) in target_of}
        for name, goal in goals.items()
    }
    needs = {name: reachable(uses[name], uses.__getitem__) for name in goals}
    doubtful = {str(id(root)), *needs[str(id(root))]}

    def ending(asked: set[str], depth: int) -> set[str] | None:
        """Those that some value fits. None if llguidance refuses the question.

        A target so many references deep is stood in for by a reference to itself. llguidance takes that on trust too,
        and refuses the question if it has to combine it with another schema.
        """
        near = {used: far for name in asked for used, far in needs[name].items() if far <= depth}
        copies = {name: _copy(goals[name], target_of, doubtful) for name in asked}
        others = {name: _copy(goals[name], target_of, doubtful) for name, far in near.items() if far < depth}
        others |= {name: {"$ref": f"#/$defs/{name}"} for name, far in near.items() if far == depth}
        draft = {"$schema": root["$schema"]} if "$schema" in root else {}
        keys = schema_matcher(draft | {"properties": copies, "additionalProperties": False, "$defs": others})
        return None if keys.is_error() else {name for name in asked if may_begin(keys, "{" + json.dumps(name))}

    while doubtful := _still_doubtful(doubtful, needs):
        if (found := ending(doubtful, len(goals))) is None:  # The whole schema will be refused for it.
            return
        if not found:
            break
        doubtful -= found
        pending = {name for name in doubtful if uses[name] & found}
        while pending:  # A chain is followed with a small question for each link.
            pending.remove(name := min(pending, key=lambda name: len(uses[name])))
            if any(ending({name}, depth) for depth in range(3)):
                doubtful.remove(name)
                pending |= {other for other in doubtful if name in uses[other]}
    if str(id(root)) in doubtful and not schema_matcher(root).is_error():
        raise ValueError("it is unsatisfiable: $ref makes every value contain another")
    for node in nodes:
        if target_of.get(id(node)) in doubtful:
            del node["$ref"]
            node["allOf"] = [*as_list(node.get("allOf", [])), False]


def _still_doubtful(doubtful: set[str], needs: dict[str, dict[str, int]]) -> set[str]:
    """Leaves out the targets that lead to no doubtful one, which need no question."""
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
