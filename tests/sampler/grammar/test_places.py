"""Answers share a mask only if llguidance gives them the same one."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.sampler.grammar.support import closing, constraint_of
from tests.sampler.grammar.test_properties import LIST, random_requests, random_schema
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.vocabulary import mask_bytes

SHORT, DIGITS = {"type": "string", "maxLength": 3}, {"type": "string", "pattern": "^1?2?3?$"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    SHORT,
    record(a={"type": "array", "items": {"anyOf": [record(b={"type": "string"}), SHORT]}}, b={"type": "integer"}),
    record(a={"$ref": "#/$defs/digits"}, b=record(a={"type": "string"})) | {"$defs": {"digits": DIGITS}},
    record(a={"$ref": "#digits"}) | {"$defs": {"digits": DIGITS | {"$anchor": "digits"}}},
    record(a={"type": "string"}, b={"type": "object", "required": ["a"], "additionalProperties": DIGITS}),
    {"anyOf": [record(a={"const": 1}, b=SHORT), record(a={"const": 2}, b={"type": "null"})]},
    {"enum": [[1, "a"], [2, None]]},
]


def walk(llm, form, rng, known):
    """Writes a random answer, and yields whether each of its masks was known already."""
    constraint, size = constraint_of(llm, form), llm.engine.model.vocab_size
    weights = np.ones(size)
    weights[list(closing(llm)["bias"])] = [20 if bias > 0 else 0.2 for bias in closing(llm)["bias"].values()]
    weights[llm.prompts.encode("\\", add_special_tokens=False)] = 20
    while constraint.is_open and constraint.frontier < 40:
        mask = np.empty(mask_bytes(size), np.uint8)
        constraint.parser.matcher.fill(mask)
        constraint.restrict(mask, too_short=False)
        key = constraint.mask_key()
        yield key in known
        assert known.get(key, mask).tobytes() == mask.tobytes(), (form, key)
        if key and constraint.shares_mask():
            known[key] = mask
        allowed = np.unpackbits(mask, bitorder="little")[:size]
        assert constraint.read(rng.choices(range(size), weights * allowed))


@pytest.mark.parametrize("compact", [True, False])
def test_answers_at_the_same_place_have_the_same_mask(llm_of, compact, count=3):
    llm, rng, found = llm_of("sdar"), random.Random(compact), Counter()
    for schema in [*SCHEMAS, *(random_schema(rng) | {"$defs": {"list": LIST}} for _ in range(count))]:
        known = {}
        for _ in range(8):
            found.update(walk(llm, {"json": schema, "disable_any_whitespace": compact}, rng, known))
    assert found[True] > 100


@pytest.mark.parametrize("family", ["sdar", "autoregressive", "diffusion_gemma"])
def test_answers_are_the_same_without_shared_masks(llm_of, monkeypatch, family):
    llm = llm_of(family)
    prompts, params = random_requests(llm, family, 8, max_tokens=32)
    shared = [output.outputs[0].token_ids for output in llm.generate(prompts + prompts[::-1], params * 2)]
    assert llm.engine.runner.head.grammar_mask._known
    monkeypatch.setattr(Constraint, "mask_key", lambda self: None)
    assert [output.outputs[0].token_ids for output in llm.generate(prompts + prompts[::-1], params * 2)] == shared
