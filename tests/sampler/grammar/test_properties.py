"""The guarantees, over seeded random schemas and ways of decoding, on every family."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from tests.sampler.grammar.support import FAMILIES, closing, encode, random_settings
from tests.support import drain
from unmask import SamplingParams

NAMES = ["id", "name", "é", 'a"b', "tags"]
LEAVES = [
    {"type": "boolean"},
    {"type": ["null", "integer"]},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 120, "multipleOf": 3},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["red", "green", 7, None, [1]]},
    {"const": "the same"},
    {"$ref": "#/$defs/list"},
]
LIST = {"type": ["object", "null"], "properties": {"n": {"$ref": "#/$defs/list"}}, "additionalProperties": False}


def random_schema(rng, depth=2):
    kind = rng.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "object":
        properties = {name: random_schema(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(1, 3))}
        required = [name for name in properties if rng.random() < 0.7]
        others = rng.choice([False, False, {"type": "null"}])
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
    return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]} if kind == "anyOf" else rng.choice(LEAVES)


def random_requests(llm, family, count, max_tokens=96):
    """Prompts and settings, each with a random schema."""
    rng, params = random.Random(family), []
    for _ in range(count):
        form = {"json": random_schema(rng) | {"$defs": {"list": LIST}}, "disable_any_whitespace": rng.random() < 0.5}
        settings = random_settings(family, rng)
        if rng.random() < 0.2 and not settings.get("thinking"):
            settings["logprobs"] = 0
        params.append(
            SamplingParams(structured_outputs=form, max_tokens=max_tokens, extra_args=closing(llm), **settings)
        )
    return [rng.choices(range(20, 250), k=rng.randint(1, 9)) for _ in params], params


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_stops_is_valid_and_its_forwards_are_bounded(llm_of, family):
    llm = llm_of(family)
    prompts, params = random_requests(llm, family, 24)
    answers = [output.outputs[0] for output in llm.generate(prompts, params)]
    for answer, own in zip(answers, params, strict=True):
        assert answer.finish_reason in ("stop", "length"), answer.error
        if answer.finish_reason == "stop":
            schema = json.loads(own.structured_outputs.json)
            validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
            validator.validate(json.loads(answer.text))
        if not own.thinking:  # a step a token, two edit steps for every four, and a block before the grammar steps in
            assert answer.forwards <= 1.5 * len(answer.token_ids) + 20
        if own.logprobs is not None:
            assert all(entry[i].logprob <= 0 for i, entry in zip(answer.token_ids, answer.logprobs, strict=True))
    assert sum(answer.finish_reason == "stop" for answer in answers) >= 16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_valid_free_answer_keeps_its_tokens_and_its_forwards(llm_of, family):
    """Most of the vocabulary is invalid, so a mask would change confidences and draws."""
    llm, rng = llm_of(family), random.Random(family)
    hidden = {
        max(llm.engine.tokenizer.special_tokens.keys() - {llm.engine.scheme.mask_id} - llm.engine.scheme.stop_ids): 13.0
    }
    digits = {"bias": hidden | {encode(llm, digit)[0]: 13.0 for digit in "0123456789"}}
    settings = [random_settings(family, rng) | {"max_tokens": 10, "extra_args": digits} for _ in range(24)]
    prompts = [rng.choices(range(20, 250), k=3) for _ in settings]
    free, held = (
        [output.outputs[0] for output in llm.generate(prompts, [SamplingParams(**s | more) for s in settings])]
        for more in ({}, {"structured_outputs": {"regex": "[0-9]*"}})
    )
    assert all(re.fullmatch("[0-9]*", answer.text) for answer in held)
    valid = [(one, other) for one, other in zip(free, held, strict=True) if re.fullmatch("[0-9]+", one.text)]
    assert len(valid) >= 4
    for one, other in valid:
        assert (other.token_ids, other.commit_steps, other.forwards) == (one.token_ids, one.commit_steps, one.forwards)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_is_cut_is_a_prefix_of_a_valid_one(llm_of, family):
    llm, rng, choices = llm_of(family), random.Random(family), ["añ€b, or else", "a€ñ€ and more", "€€€€€"]
    params = [
        SamplingParams(structured_outputs={"choice": choices}, max_tokens=length, **random_settings(family, rng))
        for length in range(1, 10)
    ]
    for output in llm.generate([[50, 51]] * len(params), params):
        answer = output.outputs[0]
        assert answer.finish_reason == "length"
        assert any(choice.startswith(answer.text) for choice in choices), answer.text
    assert len(answer.text) >= 3


@pytest.mark.parametrize("family", ["sdar", "fast_dllm_v2", "llada", "autoregressive", "hybrid", "diffusion_gemma"])
def test_answers_are_the_same_beside_free_ones_streamed_overlapped_preempted_and_cached(llm_of, family):
    llm = llm_of(family)
    prompts, params = random_requests(llm, family, 6, max_tokens=32)
    prompts = [[30] * 17 + prompt for prompt in prompts] + [[7, 8, 9]] * 2
    params += [SamplingParams(max_tokens=20, temperature=1.0, seed=seed) for seed in range(2)]
    alone = [llm.generate([prompt], own)[0].outputs[0] for prompt, own in zip(prompts, params, strict=True)]

    engine, rng = llm_of(family, page_size=4).engine, random.Random(0)
    engine.overlap, step, streamed = True, engine.step, {}

    def streaming_step():
        outputs = step()
        while engine.scheduler.running and rng.random() < 0.4:
            engine.scheduler.preempt(next(reversed(engine.scheduler.running.values())))
        for output in outputs:
            assert output.outputs[0].text.startswith(streamed.get(output.request_id, ""))
            streamed[output.request_id] = output.outputs[0].text
        return outputs

    engine.step = streaming_step
    for number, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        engine.add(engine.input_processor.prepare(prompt, own, str(number), report="drafts"))
    finished = drain(engine)
    together = [finished[str(number)].outputs[0] for number in range(len(alone))]
    assert [(a.token_ids, a.text, a.finish_reason) for a in together] == [
        (a.token_ids, a.text, a.finish_reason) for a in alone
    ]
    assert engine.stats().preemptions and (engine.stats().cached_prompt_tokens or family == "llada")
