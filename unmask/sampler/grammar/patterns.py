"""Rewrites the `patternProperties` under which llguidance would allow a comma that no key can follow.

It allows one in any object that is open to other keys, even if the patterns leave none. So such an object is closed.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import product
from typing import Any

from unmask.sampler.grammar.graph import leading_to, reachable
from unmask.sampler.grammar.limits import may_begin, schema_matcher
from unmask.sampler.grammar.subschemas import Schema, as_list, children, targets

SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}  # llguidance's option for JSON without `\u`
_UNNAMED = ("additionalProperties", "prefixItems", "items", "additionalItems")

# The ids of a value's schemas so far: those that say what it may hold, and those that were taken last.
_State = tuple[frozenset[int], frozenset[int]]


def settle_patterns(root: Schema, nodes: list[Schema], listed: Collection[str]) -> None:
    """Changes the subschemas in place, and not what is valid. `listed` has the keys that the whole schema names."""
    patterned = [node for node in nodes if node.get("patternProperties")]
    for node in patterned:
        _settle(node, listed)
    groups = _groups(root, nodes, [node for node in patterned if node.get("additionalProperties") is not False])
    uses = Counter(id(node) for group in groups for node in group)
    for group in groups:
        patterns = {pattern: True for node in group for pattern in node["patternProperties"]}
        if _leave_no_key(listed, patterns):  # Then every value fits `closed`, which closes the whole group.
            matched = {name for pattern in patterns for name in _matching(pattern, listed)}
            others = {name: True for name in listed if name not in matched}
            closed = {"properties": others, "patternProperties": patterns, "additionalProperties": False}
            node = min(group, key=lambda node: uses[id(node)])  # In another group, patterns could overlap these.
            node["allOf"] = [*as_list(node.get("allOf", [])), closed]


def _settle(node: Schema, listed: Collection[str]) -> None:
    """A pattern that matches only listed keys becomes those properties. An object that has no other key is closed."""
    patterns = node["patternProperties"]
    for pattern in list(patterns):
        names = _matching(pattern, listed)
        only = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
        if _has_no_key(only | {"additionalProperties": False}):
            schema, properties = patterns.pop(pattern), node.setdefault("properties", {})
            for name in names:
                properties[name] = {"allOf": [properties.get(name, True), schema]}
    if _leave_no_key(node.get("properties", ()), patterns):
        node["additionalProperties"] = False
    # With a keyword such as `anyOf` between these two, llguidance would take the patterns' keys for additional ones.
    node |= {way: node.pop(way) for way in ("patternProperties", "additionalProperties") if way in node}


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    strings = schema_matcher({"type": "string", "pattern": pattern})
    return [name for name in names if may_begin(strings, json.dumps(name, ensure_ascii=False))]


def _leave_no_key(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return _has_no_key({"properties": dict.fromkeys(names, False), "patternProperties": dict.fromkeys(patterns, False)})


def _has_no_key(schema: Schema) -> bool:
    """False if llguidance refuses it, since it will then refuse the whole schema."""
    objects = schema_matcher(schema | {"type": "object", "x-guidance": SHORT_ESCAPES})
    return not (objects.is_error() or may_begin(objects, '{"'))


def _groups(root: Schema, nodes: list[Schema], wanted: list[Schema]) -> list[list[Schema]]:
    """Each group of the `wanted` subschemas that can apply to one value. Any pattern is taken to match any key."""
    target_of = targets(root, nodes)
    held = {id(node): [id(target_of.get(id(node))), *(id(each) for _, each in children(node, root))] for node in nodes}
    leading = leading_to(map(id, wanted), held)
    useful = {id(node): node for node in nodes if id(node) in leading}

    def ways(taken: frozenset[int], choices: list[list[Any]]) -> Iterator[_State]:
        """The ways to take one more schema from each list."""
        for way in product(*({id(each) if id(each) in useful else 0 for each in choice} for choice in choices)):
            new = frozenset(way) - taken - {0}
            yield taken.union(n for n in new if useful[n].keys() & {"properties", "patternProperties", *_UNNAMED}), new

    def after(state: _State) -> Iterator[_State]:
        """Takes all the schemas of one value, and then goes on to each value within it."""
        taken, new = state
        if new:
            yield from ways(taken, [choice for n in new for choice in [[target_of.get(n)], *_beside(useful[n])]])
            return
        for name in {None, *(name for n in taken for name in useful[n].get("properties", ()))}:
            yield from ways(frozenset(), [choice for n in taken for choice in _within(useful[n], name)])

    states = reachable(ways(frozenset(), [[root]]), after)
    found = {taken.intersection(map(id, wanted)) for taken, new in states if not new}
    return [[node for node in wanted if id(node) in group] for group in found if group]


def _beside(node: Schema) -> list[list[Any]]:
    branches = [as_list(node[keyword]) for keyword in ("anyOf", "oneOf") if keyword in node]
    return branches + [[member] for member in as_list(node.get("allOf", []))]


def _within(node: Schema, name: str | None) -> list[list[Any]]:
    """The schemas for the value of this key. None stands for any key that is not listed, and for an array's items."""
    unnamed = [True, *(each for keyword in _UNNAMED for each in as_list(node.get(keyword, [])))]
    return [as_list(node.get("properties", {}).get(name, unnamed)), [True, *node.get("patternProperties", {}).values()]]
