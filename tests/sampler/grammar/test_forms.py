"""Each kind of constraint, what it costs in forwards, and what it does with mixins and logits processors."""

import json
import random
import re

import numpy as np
import pytest
from jsonschema import validate
from pydantic import BaseModel

from tests.sampler.grammar.support import FAMILIES, closing, encode, random_settings, wanting
from tests.support import SDAR, tiny_llm
from unmask import LLM, SamplingParams, StructuredOutputsParams
from unmask.demo.tasks import TASKS
from unmask.kernels.select import select_kernels
from unmask.mixins import SampleBatch, SamplerMixin

PROMPT = [40, 41, 42, 43]
LONG = "This sentence is all forced, so no forward is spent on any of its tokens"


class Pet(BaseModel):
    name: str
    legs: int


def answer_of(llm, form, prompt=PROMPT, **settings):
    return llm.generate([prompt], SamplingParams(structured_outputs=form, **{"max_tokens": 96, "seed": 0} | settings))[
        0
    ].outputs[0]


@pytest.mark.parametrize(
    ("form", "is_valid"),
    [
        ({"json": Pet}, Pet.model_validate_json),
        (StructuredOutputsParams(json=Pet.model_json_schema()), Pet.model_validate_json),
        ({"json": '{"type": "boolean"}', "regex": None}, lambda text: type(json.loads(text)) is bool),
        ({"json_object": True}, lambda text: type(json.loads(text)) is dict),
        ({"regex": r"\d{3}/[a-f]{2}"}, re.compile("[0-9]{3}/[a-f]{2}").fullmatch),
        ({"regex": "^(a|b)$"}, ["a", "b"].__contains__),
        ({"regex": ""}, "".__eq__),
        ({"choice": ["", *(f"{n}!" for n in range(500))]}, re.compile("([0-9]+!)?").fullmatch),
        ({"choice": ["a|b", '"é"\n', "<|im_end|>😀"]}, ["a|b", '"é"\n', "<|im_end|>😀"].__contains__),
        ({"grammar": 'start: "(" start ")" | "]"'}, re.compile(r"\(*]\)*").fullmatch),
        ({"grammar": 'root ::= "x=" [0-9] ("," [0-9])?'}, re.compile(r"x=\d(,\d)?").fullmatch),
    ],
)
def test_every_answer_has_its_form(llm_of, form, is_valid):
    llm = llm_of("sdar")
    extra_args = {"bias": closing(llm)["bias"] | {encode(llm, mark)[0]: 16.0 for mark in '"}'}}
    params = SamplingParams(structured_outputs=form, n=4, temperature=1.0, seed=1, extra_args=extra_args)
    for answer in llm.generate([PROMPT], params)[0].outputs:
        assert answer.finish_reason == "stop" and is_valid(answer.text), answer.text


def test_a_grammar_may_hold_schemas_and_special_tokens_and_end_with_a_stop_token(llm_of):
    llm, schema = llm_of("diffusion_gemma"), json.dumps({"const": {"a": "%json 1"}})
    lark = f'// %json\nstart: <|tool_call> "%json " %json {schema} <[14]> <|tool_response>'
    form = {"grammar": lark, "disable_any_whitespace": True}
    for logprobs in (None, 0):
        answer = answer_of(llm, form, skip_special_tokens=False, logprobs=logprobs)
        assert answer.text == '<|tool_call>%json {"a":"%json 1"}<tool_call|>'
        assert (answer.finish_reason, answer.stop_reason) == ("stop", 15)


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_text_costs_no_forward(llm_of, family):
    llm = llm_of(family)
    edits = {
        "dmax": {"block_size": 2},
        "llada2_1": {"block_size": 4, "max_edit_steps": 1},
        "llada2_2": {"block_size": 8, "steps": 1, "max_edit_steps": 1},
    }
    settings = {"thinking": False} if family == "hybrid" else edits.get(family, {})
    whole = answer_of(llm, {"choice": [LONG]}, **settings)
    assert (whole.text, whole.finish_reason) == (LONG, "stop")
    assert whole.forwards <= 1 + (family in edits)
    parts = answer_of(llm, {"regex": f"{LONG} [0-9] {LONG}"}, max_tokens=160, **settings)
    assert re.fullmatch(f"{LONG} [0-9] {LONG}", parts.text)
    assert parts.forwards <= 8 < len(parts.token_ids) / 10


def test_draws_after_forced_text_are_those_of_the_free_answer(llm_of):
    llm, text = llm_of("autoregressive"), "#####"
    bias = {encode(llm, digit)[0]: 30.0 for digit in "0123456789"}
    extra_args = {"bias": bias, "wants": [*encode(llm, text), None], "start": len(PROMPT)}
    free, held = (
        answer_of(llm, form, temperature=2.0, seed=3, max_tokens=15, extra_args=extra_args)
        for form in (None, {"regex": text + "[0-9]*"})
    )
    assert held.token_ids == free.token_ids and len(set(free.text)) > 3
    assert held.forwards == free.forwards - 4


@pytest.mark.parametrize("family", ["sdar", "llada2_1", "dream", "autoregressive", "diffusion_gemma"])
@pytest.mark.parametrize("text", ['{"name":"Bo","legs":4}', '\n {\n    "name": "\\u00e9 é",\n    "legs": 2\n}\n'])
def test_valid_json_is_kept_with_its_white_space_and_escapes(llm_of, family, text):
    llm = llm_of(family)
    free, held = (answer_of(llm, form, extra_args=wanting(llm, PROMPT, text)) for form in (None, {"json": Pet}))
    assert (held.text, held.token_ids, held.finish_reason) == (text, free.token_ids, "stop")
    assert held.forwards <= free.forwards


@pytest.mark.parametrize("start", ["", "{", "{}"])
def test_white_space_cannot_go_on_for_ever(llm_of, start):
    llm = llm_of("sdar")
    extra_args = closing(llm) | {"wants": encode(llm, start + "\n"), "start": len(PROMPT)}
    answer = answer_of(llm, {"json": {"type": "object", "maxProperties": 0}}, max_tokens=200, extra_args=extra_args)
    assert answer.finish_reason == "stop" and json.loads(answer.text) == {}


@pytest.mark.parametrize("family", ["sdar", "dream", "autoregressive", "diffusion_gemma"])
def test_a_key_cannot_hide_from_its_schema_in_escapes(llm_of, family):
    llm, schema = llm_of(family), {"type": "object", "properties": {"a": {"type": "integer"}}}
    texts = ['{"\\u0061":"x"}', '{"\\u0062":"x"}', '{"b":["x","\\u0061"]}']
    hidden, *others = (
        answer_of(llm, {"json": schema}, extra_args=closing(llm, 14.0) | wanting(llm, PROMPT, text)) for text in texts
    )
    assert hidden.text.startswith('{"\\u0061') and not hidden.text.startswith('{"\\u0061"'), hidden.error
    assert hidden.finish_reason == "length" or "a" not in json.loads(hidden.text)
    assert [answer.text for answer in others] == texts[1:]


@pytest.mark.parametrize("keyword", ["properties", "patternProperties"])
@pytest.mark.parametrize("key", ["é", "<"])
def test_a_key_that_is_often_escaped_cannot_hide(llm_of, keyword, key):
    llm, schema = llm_of("sdar"), {"type": "object", keyword: {key: {"type": "integer"}}}
    extra_args = closing(llm, 14.0) | wanting(llm, PROMPT, f'{{"\\u{ord(key):04x}":"x"}}')
    answer = answer_of(llm, {"json": schema}, extra_args=extra_args)
    assert answer.finish_reason == "stop", answer.error
    validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("regex", [r"\d( \d)+", r"1 3 \d \d"])
@pytest.mark.parametrize("seed", range(4))
def test_a_token_that_the_text_hides_does_not_make_an_answer_invalid(regex, seed):
    """After a plain prompt, the demo begins with a special token."""
    llm, settings = tiny_llm("demo", max_model_len=None), {"commit": "ancestral", "temperature": 0, "seed": seed}
    free, held = (answer_of(llm, form, "sort 7 3 9 1", max_tokens=16, **settings) for form in (None, {"regex": regex}))
    assert len(free.token_ids) > len(free.text)
    assert (held.text, held.token_ids[:-1]) == ("1 3 7 9", free.token_ids[:-1])  # either stop token may end it
    assert held.forwards <= free.forwards


def test_the_demo_keeps_its_right_answers_and_their_forwards():
    llm = tiny_llm("demo", max_model_len=None)
    chats = [[{"role": "user", "content": problem.prompt}] for problem in TASKS["sort"].unseen(12)]
    free = llm.chat(chats, SamplingParams(temperature=0))
    held = llm.chat(chats, SamplingParams(temperature=0, structured_outputs={"regex": "[0-9]( [0-9])+"}))
    assert [(o.outputs[0].token_ids, o.metrics.forwards) for o in held] == [
        (o.outputs[0].token_ids, o.metrics.forwards) for o in free
    ]


class Scribble(SamplerMixin):
    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        output.tokens[:] = (batch.positions * 7 + output.tokens) % 270
        output.accepted[:] = (batch.positions + batch.blocks[0].request.forwards) % 3 > 0
        output.edited[:] = ~batch.masked


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2", "autoregressive", "diffusion_gemma"])
def test_a_mixin_cannot_make_an_answer_invalid(llm_of, family):
    llm, rng, form = llm_of(family, sampler_mixins=[Scribble]), random.Random(0), {"regex": "([a-z][0-9]){5}"}
    for _ in range(8):
        answer = answer_of(llm, form, **random_settings(family, rng))
        assert answer.finish_reason == "stop" and re.fullmatch(form["regex"], answer.text), answer.error


class Edit(SamplerMixin):
    """Writes "!bcd" in the first step. Once the block is full, it edits "b" to "x" and "c" to "?"."""

    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        text = "!bcd" if batch.masked.any() else "!x?d"
        output.tokens[:] = [ord(text[position % 4]) - ord("!") for position in batch.positions]
        output.accepted[:] = batch.masked
        output.edited[:] = ~batch.masked & (batch.blocks[0].request.forwards > 2)


def test_an_edit_behind_the_frontier_stands_only_if_the_text_stays_valid(llm_of):
    llm = llm_of("sdar", sampler_mixins=[Edit])
    answer = answer_of(llm, {"regex": "[a-z]{4}"}, block_size=4, edit_threshold=0.5, max_edit_steps=3, max_tokens=4)
    assert re.fullmatch("[a-z]xcd", answer.text)


def test_a_processor_that_bans_every_valid_token_ends_only_its_own_request(llm_of):
    llm = llm_of("sdar")
    banned = {"bias": {encode(llm, letter)[0]: -float("inf") for letter in "xz"}}
    params = [SamplingParams(structured_outputs={"choice": ["x", "z"]}, extra_args=args) for args in (banned, None)]
    assert [output.outputs[0].finish_reason for output in llm.generate([PROMPT] * 2, params)] == ["error", "stop"]


def test_masks_go_up_with_the_steps_one_upload_and_nothing_is_read_back(monkeypatch):
    """Meta tensors have no values, so reading one raises."""
    pytest.importorskip("triton")
    monkeypatch.setattr(
        "unmask.engine.worker.start.select_kernels", lambda *_: select_kernels("meta", "bfloat16", "triton")
    )
    engine = LLM(SDAR).engine
    parent = engine.input_processor.prepare([5] * 9, SamplingParams(structured_outputs={"regex": "[a-c]+"}))
    decoder = parent.answers[0].decoder
    decoder.request.constraint.guide()
    engine.add(parent)
    begun = engine.runner.forward(scheduled := engine.scheduler.schedule())
    hidden, head = engine.runner.finish(begun, scheduled, np.array([9, 10, 11])), engine.runner.head
    head.grammar_mask.prepare([(None, decoder.request.constraint)], is_alone=True)
    proposals = head.propose(hidden, np.array([9, 10, 11]), SampleBatch(decoder.plan.blocks))
    mask = np.zeros(320, np.bool_)
    mask[[engine.tokenizer.id_of(letter) for letter in "abc"]] = True
    assert not proposals.faults
    assert np.packbits(mask, bitorder="little").tobytes() in head._staging._bytes[: head._staging._used].tobytes()
