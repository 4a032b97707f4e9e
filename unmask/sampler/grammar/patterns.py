"""Rewrites the `patternProperties` under which llguidance would allow a comma that no key can follow."""

import json
from collections.abc import Collection

from unmask.sampler.grammar.limits import may_begin, schema_matcher
from unmask.sampler.grammar.subschemas import Schema

SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}  # llguidance's option for JSON without `\u`


def settle_patterns(nodes: list[Schema], listed: Collection[str]) -> None:
    """Changes the subschemas in place, and not what is valid. `listed` has the keys that the whole schema names."""
    for node in nodes:
        _settle(node, listed)
    extensible = (node for node in nodes if node.get("additionalProperties") is not False)
    patterns = {pattern: False for node in extensible for pattern in node["patternProperties"]}
    if patterns and _has_no_key({"properties": dict.fromkeys(listed, False), "patternProperties": patterns}):
        raise ValueError("patternProperties cannot be enforced where several subschemas share out all keys among them")


def _settle(node: Schema, listed: Collection[str]) -> None:
    """A pattern that matches only listed keys becomes those properties. An object that has no other key is closed."""
    patterns = node["patternProperties"]
    for pattern in list(patterns):
        strings = schema_matcher({"type": "string", "pattern": pattern})
        if strings.is_error():  # The whole schema will be refused for it.
            return
        names = [name for name in listed if may_begin(strings, json.dumps(name, ensure_ascii=False))]
        only = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: True}}
        if _has_no_key(only | {"additionalProperties": False}):
            schema, properties = patterns.pop(pattern), node.setdefault("properties", {})
            for name in names:
                properties[name] = {"allOf": [properties.get(name, True), schema]}
    if _has_no_key({way: dict.fromkeys(node.get(way, ()), False) for way in ("properties", "patternProperties")}):
        node["additionalProperties"] = False


def _has_no_key(schema: Schema) -> bool:
    objects = schema_matcher(schema | {"type": "object", "x-guidance": SHORT_ESCAPES})
    return not (objects.is_error() or may_begin(objects, '{"'))
