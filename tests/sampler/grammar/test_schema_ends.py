"""An accepted schema has no dead end, and one that is refused for an endless $ref has no value."""

import json
import random
from collections import Counter

import pytest
from jsonschema import Draft202012Validator

from unmask import StructuredOutputsParams
from unmask.sampler.grammar import patterns, recursion
from unmask.sampler.grammar.limits import byte_matcher, complaint, rehearse
from unmask.sampler.grammar.source import source_of


def link(to):
    return {"type": "object", "properties": {"n": {"$ref": f"#/$defs/d{to}"}}, "required": ["n"]}


def typed(to):
    return {"$ref": f"#/$defs/d{to}", "type": "array"}


LINKS = {
    "plain": lambda n: link(n + 1),
    "either way": lambda n: {"anyOf": [link(n + 1), link(max(n - 1, 0))]},
    "or itself": lambda n: {"anyOf": [link(n + 1), link(n)], "type": "object"},
    "combined": lambda n: {"anyOf": [link(n + 1) | {"additionalProperties": typed("leaf")}]},
}


@pytest.mark.parametrize("back_to", [0, 100])
@pytest.mark.parametrize("kind", LINKS)
def test_the_questions_about_a_chain_of_references_grow_only_as_the_chain_does(monkeypatch, kind, back_to):
    asked, ask = [], recursion.schema_matcher
    monkeypatch.setattr(recursion, "schema_matcher", lambda schema: asked.append(schema) or ask(schema))
    ends = {"d100": {"type": "array", "items": {"$ref": f"#/$defs/d{back_to}"}}, "dleaf": {"minItems": 1}}
    schema = link(0) | {"$defs": {f"d{n}": LINKS[kind](n) for n in range(100)} | ends}
    matcher = byte_matcher(source_of(StructuredOutputsParams(json=schema), True).text)
    assert matcher.consume_tokens([1 + byte for byte in b'{"n":' * 101 + b"[]" + b"}" * 101]) and matcher.is_accepting()
    assert len(json.dumps(asked)) < 15 * len(json.dumps(schema))


@pytest.mark.parametrize("combined", [{"$ref": "#/$defs/d1"}, {"allOf": [{"$ref": "#/$defs/d1"}]}])
def test_a_schema_that_requires_the_optional_recursion_of_another_is_endless(combined):
    defs = {"d0": combined | {"required": ["n"]}, "d1": link(0) | {"required": []}}
    with pytest.raises(ValueError, match="unsatisfiable"):
        source_of(StructuredOutputsParams(json=link(0) | {"$defs": defs}), True)


def test_the_search_for_patterns_that_meet_grows_only_as_a_chain_of_choices_does(monkeypatch):
    looked_at, beside = [], patterns._beside
    monkeypatch.setattr(patterns, "_beside", lambda node: looked_at.append(node) or beside(node))
    defs = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}, link(n)]} for n in range(50)}
    source_of(
        StructuredOutputsParams(json=link(0) | {"$defs": defs | {"d50": {"patternProperties": {"^a": {}}}}}), True
    )
    assert 50 < len(looked_at) < 500


def test_an_unused_definition_that_llguidance_would_refuse_hides_no_endless_one():
    defs = {"d0": link(0), "d1": link(1) | {"not": {}}}
    with pytest.raises(ValueError, match="unsatisfiable"):
        source_of(StructuredOutputsParams(json=link(0) | {"$defs": defs}), True)


KEYS = ["a", "b"]
PATTERNS = ["^a", "^b$", "^[ab]$", "^c+$", "[^a-c]", "^", "^([^a]|$)"]
LEAVES = [
    True,
    False,
    {"type": "null"},
    {"type": "object"},
    {"type": "array"},
    {"const": {"a": None}},
    {"enum": [1, []]},
]
LEAVES += [
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"type": "integer", "minimum": 1, "maximum": 2, "multipleOf": 3},
]
LEAVES += [{"type": "string", "pattern": "^a$", "minLength": 2}, {"type": "string", "pattern": "[a&&b]"}]
LEAVES += [{"const": "\x01"}, {"const": "\x7f"}, {"type": "number", "minimum": 0.1, "maximum": 0.2, "multipleOf": 0.25}]
LEAVES += [{"$ref": "#"}, {"$ref": "#/$defs/other"}, {"$ref": "#other"}] * 3


def random_schema(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    kind = rng.choice(["object", "object", "object", "array", "anyOf", "allOf", "allOf"])

    def inner():
        return random_schema(rng, depth - 1)

    if kind.endswith("Of"):
        return {kind: [inner(), inner()]}
    keywords = {"prefixItems": [inner()], "items": inner(), "minItems": rng.randint(1, 2)}
    if kind == "object":
        keywords = {
            "properties": {key: inner() for key in rng.sample(KEYS, rng.randint(1, 2))},
            "required": rng.sample(KEYS, 1),
            "patternProperties": {rng.choice(PATTERNS): inner()},
            "additionalProperties": rng.choice([False, inner()]),
        } | rng.choice([{}, {}, {}, {"minProperties": 1}, {"maxProperties": 2}])
    return {name: value for name, value in ({"type": kind} | keywords).items() if rng.random() < 0.6}


def walk(matcher, rng, length):
    """Some random bytes, and then bytes that tend to end the answer. Returns the text, and whether it ended."""
    matcher, text = matcher.deep_copy(), b""
    while len(text) < 300 and not (matcher.is_accepting() and (len(text) >= length or matcher.is_stopped())):
        mask = int.from_bytes(matcher.compute_bitmask(), "little") >> 1
        is_in_string = mask.bit_count() > 100
        likely = b'{[,"abc' if len(text) < length else b'"' if is_in_string else b"}]"
        allowed = [[byte for byte in each if mask >> byte & 1] for each in (likely, b'"n1abcd[{,', range(256))]
        if matcher.is_error() or not any(allowed):
            return text, False
        text += bytes([rng.choice(next(filter(None, allowed)))])
        matcher.consume_token(1 + text[-1])
    return text, len(text) < 300


def is_valid(schema, value):
    try:
        return Draft202012Validator(schema).is_valid(value)
    except RecursionError:  # The schema refers to itself for the same value.
        return None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Possible set intersection")
def test_random_walks_under_random_schemas_end_in_valid_values(count=300):
    outcomes = Counter()
    for rng in map(random.Random, range(count)):
        schema = {
            "allOf": [random_schema(rng, 2)],
            "$defs": {"other": {"$anchor": "other", "allOf": [random_schema(rng, 2)]}},
        }
        try:
            matcher = byte_matcher(
                source_of(StructuredOutputsParams(json=schema, disable_any_whitespace=True), True).text
            )
        except ValueError as error:
            if "$ref" in str(error):
                outcomes["endless"] += 1
                assert not any(is_valid(schema, value) for value in (None, [], {}, [None], {"a": None}, {"b": {}})), (
                    schema
                )
            continue
        for length in () if complaint(rehearse(matcher)) else (0, 5, 10, 20):
            outcomes["walked"] += 1
            text, has_ended = walk(matcher, rng, length)
            assert has_ended and is_valid(schema, json.loads(text)) is not False, schema
    assert outcomes["endless"] > 10 and outcomes["walked"] > 300


def shared_out(rng, depth, last=False):
    """Objects whose patterns, if they meet, may leave no key. The patterns do not overlap."""

    def inner():
        return shared_out(rng, depth - 1, last)

    if not depth:
        own = {pattern: rng.choice([False, False, {"type": "null"}]) for pattern in rng.sample(SHARES, 1)}
        listed = {"properties": {"a": {"type": "null"}}}
        return rng.choice([{"patternProperties": own} | listed] * 3 + [{} if last else {"$ref": "#/$defs/other"}])
    ways = [
        lambda: {"allOf": [inner(), inner()]},
        lambda: {"allOf": [inner(), inner()]},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"properties": {"a": inner(), "c": inner()}},
        lambda: {"additionalProperties": inner()},
        lambda: {"patternProperties": {rng.choice(SHARES): inner()}, "anyOf": [inner()]},
        lambda: {"items": inner()},
    ]
    return rng.choice(ways)()


SHARES = [r"^a[\s\S]", "^([^a]|$)"]  # Together they match every key but "a".
VALUES = [{}, {"a": None}, {"ab": None}, {"b": None}, {"b": 1}, {"a": None, "b": None}]
VALUES += [outer for value in VALUES for outer in ([value], {"a": value}, {"c": value}, {"ab": value})]


@pytest.mark.slow
def test_patterns_that_share_out_all_keys_are_enforced_without_a_dead_end(count=100):
    for rng in map(random.Random, range(count)):
        schema = shared_out(rng, 3) | {"$defs": {"other": shared_out(rng, 1, last=True)}}
        matcher = byte_matcher(source_of(StructuredOutputsParams(json=schema, disable_any_whitespace=True), True).text)
        for value in VALUES:
            tokens = [1 + byte for byte in json.dumps(value, separators=",:").encode()]
            assert (matcher.validate_tokens(tokens) == len(tokens)) == is_valid(schema, value), (schema, value)
            after = matcher.deep_copy()  # A comma takes the place of the last brackets.
            after.try_consume_tokens(
                [1 + byte for byte in json.dumps(value, separators=",:").rstrip("]}").encode() + b","]
            )
            text, has_ended = walk(after, rng, 0)
            assert has_ended, (schema, value, text)
