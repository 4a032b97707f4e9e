"""Rewrites the `patternProperties` under which llguidance would allow a comma that no key can follow."""

import json
from collections.abc import Collection
from functools import cache
from typing import Any

from llguidance import LLMatcher

from unmask.sampler.grammar.limits import Bytes, new_matcher


def settle_patterns(node: dict[str, Any], listed: Collection[str]) -> None:
    """Changes a subschema in place, and not what is valid under it. `listed` has the keys that the whole schema names.

    A pattern that matches only listed keys becomes those properties. An object is closed if its
    properties and patterns leave no other key.
    """
    patterns = node["patternProperties"]
    for pattern in list(patterns):
        strings = _matcher({"type": "string", "pattern": pattern})
        if strings.is_error():  # The whole schema will be refused for it.
            return
        names = [name for name in listed if _may_begin(strings, json.dumps(name, ensure_ascii=False))]
        only = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
        if _has_no_key(only | {"additionalProperties": False}):
            schema, properties = patterns.pop(pattern), node.setdefault("properties", {})
            for name in names:
                properties[name] = {"allOf": [properties.get(name, True), schema]}
    if _has_no_key({way: dict.fromkeys(node.get(way, ()), False) for way in ("properties", "patternProperties")}):
        node["additionalProperties"] = False


def _has_no_key(schema: dict[str, Any]) -> bool:
    objects = _matcher(schema | {"type": "object", "x-guidance": {"json_allowed_escapes": 'nrbtf\\"'}})
    return not (objects.is_error() or _may_begin(objects, '{"'))


def _may_begin(matcher: LLMatcher, text: str) -> bool:
    tokens = _bytes()(text)
    return matcher.validate_tokens(tokens) == len(tokens)


def _matcher(schema: dict[str, Any]) -> LLMatcher:
    return new_matcher(_bytes().compiled, LLMatcher.grammar_from_json_schema(json.dumps(schema)))


@cache
def _bytes() -> Bytes:
    return Bytes(1, {0: "</s>"})
