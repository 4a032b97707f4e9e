"""Answers share a mask only if llguidance gives them the same one."""

import json
import random
import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from tests.sampler.grammar.support import closing, constraint_of
from tests.sampler.grammar.test_gbnf import NAMES, nested, random_expression
from tests.sampler.grammar.test_properties import LIST, random_requests, random_schema
from unmask import ParameterError, SamplingParams, StructuredOutputsParams
from unmask.protocol.tools.formats import GEMMA, PLAIN, QWEN
from unmask.protocol.tools.grammar import calls_grammar
from unmask.sampler.grammar import calls, matcher, stacks
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.vocabulary import mask_bytes
from unmask.sampler.processors import grammar as grammar_mask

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
REGEXES = [
    r"^(?:ab|a\.?c{2,3}|)+[^a-c]\d?$",
    r'"([^"\\]|\\["n])*"(, [-+]?\d{1,3}){2,}',
    r"(\w+\s){1,3}[\W\d-]\S.\n\D",
    r"(a|b)*a(a|b){3}-(ab ab|b ab)*",
    r"^(?i)k[a-s]{2}(?-i:x|y)+?(?P<name>[a-z&&[^b]]|\x41)é?[+--]$|^(?s:.)b$",
]


def walk(llm, form, rng, known, start=()):
    """Writes a random answer, and yields whether each of its masks was known already."""
    constraint, size = constraint_of(llm, form), llm.engine.model.vocab_size
    weights = np.ones(size)
    weights[list(closing(llm)["bias"])] = [20 if bias > 0 else 0.2 for bias in closing(llm)["bias"].values()]
    weights[llm.prompts.encode("\\", add_special_tokens=False)] = 20
    assert constraint.read(list(start))
    while constraint.is_open and constraint.frontier < len(start) + 40:
        mask = np.empty(mask_bytes(size), np.uint8)
        constraint.parser.matcher.fill(mask)
        constraint.restrict(mask)
        key = constraint.mask_key()
        yield key in known
        assert known.get(key, mask).tobytes() == mask.tobytes(), (form, key)
        if key:
            known[key] = mask
        allowed = np.unpackbits(mask, bitorder="little")[:size]
        assert constraint.read(rng.choices(range(size), weights * allowed))


@pytest.fixture
def only_places(monkeypatch):
    """Answers that merely have the same tokens share nothing."""
    monkeypatch.setattr(matcher, "MAX_SHARED_TOKENS", -1)


@pytest.mark.parametrize("compact", [True, False])
def test_answers_at_the_same_place_have_the_same_mask(llm_of, only_places, compact, count=3):
    llm, rng, found = llm_of("sdar"), random.Random(compact), Counter()
    for schema in [*SCHEMAS, *(random_schema(rng) | {"$defs": {"list": LIST}} for _ in range(count))]:
        known = {}
        for _ in range(8):
            found.update(walk(llm, {"json": schema, "disable_any_whitespace": compact}, rng, known))
    assert found[True] > 100


@pytest.mark.parametrize("regex", REGEXES)
def test_answers_at_the_same_place_in_a_regex_have_the_same_mask(llm_of, only_places, regex):
    rng, known = random.Random(0), {}
    assert sum(sum(walk(llm_of("sdar"), {"regex": regex}, rng, known)) for _ in range(20)) > 20


def test_answers_at_the_same_place_in_gbnf_have_the_same_mask(llm_of, only_places, count=25):
    rng, found = random.Random(0), 0
    for _ in range(count):
        rules = {name: random_expression(rng, 3 if name == "root" else 2)[0] for name in NAMES}
        rules["root"], _ = nested(rules["root"], None)
        form, known = {"grammar": "\n".join(f"{name} ::= {text}" for name, text in rules.items())}, {}
        with suppress(ParameterError):  # A rule can never end.
            found += sum(sum(walk(llm_of("sdar"), form, rng, known)) for _ in range(5))
    assert found > 200


@pytest.mark.parametrize(("form", "otherwise"), [(PLAIN, None), (QWEN, "text"), (GEMMA, None), (QWEN, SCHEMAS[3])])
def test_answers_at_the_same_place_in_a_tool_call_have_the_same_mask(llm_of, only_places, form, otherwise):
    llm, rng, known, found = llm_of("sdar"), random.Random(0), {}, 0
    schemas = {"f": record(a=SHORT, b=record()), "fg": record(a={"type": "string"}), "h": SCHEMAS[5]}
    tools = calls.CallsForm(grammar=calls_grammar(form, schemas, True, otherwise, {}))
    for name in [*schemas] * 4:
        head = llm.prompts.encode(form.opening + form.before_name + name + form.after_name, add_special_tokens=False)
        found += sum(walk(llm, tools, rng, known, head))
    assert found > 20


@pytest.mark.parametrize("around", ["start: {}", 'start: "é[" "\\n" {} "[1 ]}}"\n', 'start: {} "{{" "\\"a"'])
def test_answers_at_the_same_place_in_a_lone_schema_in_lark_have_the_same_mask(llm_of, only_places, around):
    rng = random.Random(0)
    for schema in [*SCHEMAS[:3], {"type": "array", "items": SHORT, "maxItems": 2}, {"type": "integer", "maximum": 99}]:
        form, known = {"grammar": around.format(f"%json {json.dumps(schema, indent=1)}")}, {}
        assert sum(sum(walk(llm_of("sdar"), form, rng, known)) for _ in range(12)), form


@pytest.mark.parametrize("grammar", ['start: %json {} | "a"', "start: %json {} %json {}", 'start: "a"i %json {}'])
def test_lark_with_more_than_a_schema_and_strings_has_no_places(grammar):
    assert calls.calls_of(StructuredOutputsParams(grammar=grammar)) is None


def test_a_call_has_a_place_only_within_arguments_that_follow_its_own_marker():
    grammar = calls_grammar(QWEN, {"f": record(a=SHORT)}, True, "text", {5: "<tool_call>"})
    assert calls.calls_of(StructuredOutputsParams(grammar=grammar)) is None  # A request's own notes are not believed.
    outline = calls.calls_of(calls.CallsForm(grammar=grammar))
    call = b'<tool_call>\n{"name": "f", "arguments": {"a": "}'
    assert outline.key(outline.after(outline.start, b"\xff" + call))
    for text in (call, b"\xff" + call + b'"}}', b"\xff" + call.replace(b'{"a"', b"]")):
        assert outline.after(outline.start, text) is None


def place_of(form, text):
    outline = stacks.stacks_of(StructuredOutputsParams(**form))
    return outline and outline.after(outline.start, text.encode())


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ({"regex": "(?x)a b"}, ""),
        ({"regex": "[a[b[c]]]"}, ""),
        ({"regex": "a)"}, ""),
        ({"regex": "".join(f"[a{chr(0x4E00 + n)}]" for n in range(101))}, ""),
        ({"regex": "[z-a]"}, ""),
        ({"grammar": 'root ::= root "a" | "b"'}, "b"),
        ({"grammar": 'root ::= "(" root ")" | ""'}, "(" * 100),
        ({"grammar": 'root ::= "a" root "b" | "a" root "c" | ""'}, "a" * 30),
        ({"grammar": "root ::= " + "|".join(['"a"'] * 3000)}, "a"),
        ({"grammar": 'start: "a"'}, ""),
    ],
)
def test_there_is_no_place_where_it_could_be_wrong_or_costly(form, text):
    assert place_of(form, text) is None


@pytest.mark.parametrize(
    ("regex", "alike", "other"),
    [
        (r"\w+|\W1", "é語", "→"),
        ("(?i)k+|[^k]1", "K\u212a", "é"),
        ("[é-ü]+|[^é-ü]1", "éü", "ý"),
        (r"\d+|\D1", "07", "٣"),
    ],
)
def test_characters_beyond_ascii_lead_to_one_place_just_if_the_regex_treats_them_alike(regex, alike, other):
    first, second, third = (place_of({"regex": regex}, character) for character in alike + other)
    assert first and first == second != third


def test_what_is_remembered_stays_within_its_bounds(llm_of, monkeypatch):
    llm, params = llm_of("sdar"), SamplingParams(structured_outputs={"regex": "[a-z]{60}"}, max_tokens=60, seed=0)
    known = llm.engine.runner.head.grammar_mask._known
    monkeypatch.setattr(grammar_mask, "KNOWN_BYTES", 5 * grammar_mask.KEY_BYTES)
    monkeypatch.setattr(stacks, "MAX_MOVES", 5)
    assert re.fullmatch("[a-z]{60}", llm.generate([[1]], params)[0].outputs[0].text)
    assert 0 < len(known.by_key) <= 5 and 0 < len(stacks._moves) <= 5


def test_an_answer_that_is_too_short_to_stop_does_not_take_the_mask_of_one_that_may(llm_of):
    llm = llm_of("autoregressive")
    common = {"structured_outputs": {"regex": "x[ab]+"}, "extra_args": closing(llm, 100.0), "temperature": 0}
    outputs = llm.generate([[1]] * 2, [SamplingParams(min_tokens=least, **common) for least in (0, 6)])
    assert [len(output.outputs[0].text) for output in outputs] == [2, 6]


@pytest.mark.parametrize("family", ["sdar", "autoregressive", "diffusion_gemma"])
def test_answers_are_the_same_without_shared_masks(llm_of, monkeypatch, family):
    llm = llm_of(family)
    prompts, params = random_requests(llm, family, 8, max_tokens=32)
    shared = [output.outputs[0].token_ids for output in llm.generate(prompts + prompts[::-1], params * 2)]
    assert llm.engine.runner.head.grammar_mask._known.by_key
    monkeypatch.setattr(Constraint, "mask_key", lambda self: None)
    assert [output.outputs[0].token_ids for output in llm.generate(prompts + prompts[::-1], params * 2)] == shared
