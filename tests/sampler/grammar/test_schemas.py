"""Keywords that llguidance alone would enforce only in part."""

import json
import random
import sys
from datetime import date, datetime, time
from decimal import Context, Decimal

import pytest
from jsonschema import Draft202012Validator

from tests.sampler.grammar.support import closing, constraint_of, wanting
from unmask import ParameterError, SamplingParams

YEARS = ["0000", "0001", "0400", "1900", "1996", "2000", "2023", "2024", "2100"]
DAYS = [f"{year}-{day}" for year in YEARS for day in ("01-29", "02-19", "02-28", "02-29", "02-30", "12-29")]
TIMES = ["23:59:59Z", "06:06:06.5+01:00", "12:00:60Z"]


def parses(kind, text):
    try:
        kind.fromisoformat(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "kind", "texts"),
    [("date", date, DAYS), ("time", time, TIMES), ("date-time", datetime, [f"{d}T{t}" for d in DAYS for t in TIMES])],
)
def test_dates_and_times_are_real_ones(llm_of, name, kind, texts):
    constraint = constraint_of(llm_of("sdar"), {"json": {"type": "string", "format": name}})
    assert [text for text in texts if constraint.accepts(json.dumps(text))] == [t for t in texts if parses(kind, t)]


def test_a_hostname_is_no_longer_than_dns_allows(llm_of):
    constraint = constraint_of(llm_of("sdar"), {"json": {"type": "string", "format": "hostname"}})
    name = ("a" * 49 + ".") * 6
    assert constraint.accepts(json.dumps(name[:253])) and not constraint.accepts(json.dumps(name[:254]))


def test_a_keyword_that_is_newer_than_the_schemas_draft_holds(llm_of):
    constraint = constraint_of(
        llm_of("sdar"), {"json": {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}}
    )
    assert constraint.accepts("1") and not constraint.accepts("2")


BOUNDS = [0, 1, -1, 0.1, 0.75, -0.251, 0.25, 2.5, 100, 1e-7, 1e15, 0.9999999999999999, 0.1 + 0.2, 2**53 + 1, 10**18]
BOUNDS += [2**63 - 1, -(2**63), 2**64 - 1, 3.4028235e38, -sys.float_info.max, sys.float_info.max]


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_number_is_within_its_bounds_as_a_decimal_and_as_a_float(llm_of, kind):
    rng, exact, compiled = random.Random(kind), Context(prec=400), 0
    for _ in range(40):
        low, high = sorted(rng.sample(BOUNDS, 2))
        sides = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        schema = {"type": kind} | dict(rng.sample(sides, rng.choice([1, 2, 2])))
        ends = [Decimal(repr(bound)) for bound in (low, high)]
        offsets = [sign * Decimal(10) ** power for sign in (1, -1) for power in (-330, -20, -16, -1, 0)]
        near = [f"{exact.add(end, offset):f}" for end in ends for offset in (0, *offsets)]
        plain = ["0", "1", "-1", "7", "0.5", "0.7", "0.9", "0.99", "0.2", "0.25", "-0.25", "1700000000123456789"]
        plain = [text for text in plain if kind == "number" or "." not in text]
        validator = Draft202012Validator(schema)
        try:
            constraint = constraint_of(llm_of("sdar"), {"json": schema})
        except ParameterError as error:
            assert "imum" in str(error) or "no integer" in str(error), schema
            assert not any(validator.is_valid(json.loads(text)) for text in plain), schema
            continue
        compiled += 1
        for text in near + plain:
            is_valid = validator.is_valid(json.loads(text))
            assert constraint.accepts(text) in ([is_valid] if text in plain else [False, is_valid]), (schema, text)
    assert compiled >= 25


def test_the_exclusive_bounds_of_draft_4_hold(llm_of):
    schema = {"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False}
    constraint = constraint_of(llm_of("sdar"), {"json": schema})
    assert [text for text in ("0", "0.5", "1", "2", '"a"') if constraint.accepts(text)] == ["0.5", "1", '"a"']


NUMBERS = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "type": "object"}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#/$defs/loop"}}, "required": ["next"]}


@pytest.mark.parametrize(
    "schema",
    [
        NUMBERS | {"patternProperties": {"^a$": {"minimum": 5}}, "additionalProperties": False},
        NUMBERS | {"allOf": [{"patternProperties": {"^(a)$": {"minimum": 5}}, "additionalProperties": False}]},
        NUMBERS | {"patternProperties": {"^a$": {"minimum": 5}, "^([^a][\\s\\S]*|a[\\s\\S]+|)$": False}},
        {
            "type": "object",
            "properties": {"a": {"minimum": 5}, "b": {"$ref": "#/$defs/loop"}},
            "additionalProperties": False,
            "$defs": {"loop": ENDLESS},
        },
    ],
)
def test_no_comma_is_allowed_that_nothing_can_follow(llm_of, schema):
    llm = llm_of("sdar")
    params = SamplingParams(
        structured_outputs={"json": schema}, seed=0, extra_args=closing(llm) | wanting(llm, [1], '{"a":7 ,')
    )
    assert llm.generate([[1]], params)[0].outputs[0].text.replace(" ", "").strip() == '{"a":7}'
    assert not constraint_of(llm, {"json": schema}).accepts('{"a":4}')


def test_hundreds_of_optional_properties_get_an_answer(llm_of):
    llm, text = llm_of("sdar"), '{"p0":1,"p1":2,"p549":3}'
    schema = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(550)}}
    params = SamplingParams(structured_outputs={"json": schema}, extra_args=wanting(llm, [1], text))
    assert llm.generate([[1]], params)[0].outputs[0].text == text
