"""Keywords that llguidance alone would enforce only in part."""

import json
from datetime import date, datetime, time

import pytest

from unmask import SamplingParams

YEARS = ["0000", "0001", "0400", "1900", "1996", "2000", "2023", "2024", "2100"]
DAYS = [f"{year}-{day}" for year in YEARS for day in ("01-29", "02-19", "02-28", "02-29", "02-30", "12-29")]
TIMES = ["23:59:59Z", "06:06:06.5+01:00", "12:00:60Z"]


def constraint_of(llm, schema):
    parent = llm.engine.input_processor.prepare([1], SamplingParams(structured_outputs={"json": schema}))
    return parent.answers[0].decoder.request.constraint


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
    constraint = constraint_of(llm_of("sdar"), {"type": "string", "format": name})
    assert [text for text in texts if constraint.accepts(json.dumps(text))] == [t for t in texts if parses(kind, t)]


def test_a_hostname_is_no_longer_than_dns_allows(llm_of):
    constraint, name = constraint_of(llm_of("sdar"), {"type": "string", "format": "hostname"}), ("a" * 49 + ".") * 6
    assert constraint.accepts(json.dumps(name[:253])) and not constraint.accepts(json.dumps(name[:254]))


def test_a_keyword_that_is_newer_than_the_schemas_draft_holds(llm_of):
    constraint = constraint_of(llm_of("sdar"), {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1})
    assert constraint.accepts("1") and not constraint.accepts("2")
