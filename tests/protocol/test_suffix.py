"""`suffix` finds the gap's length, and then fills it as if that length had been given."""

import pytest
import torch

from tests.families.support import llm_of, raw_logits
from tests.support import DATA, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.protocol.parse import parse_request

TEXTS = [("the cat", " the mat"), ("return a", " b"), ("one, two", "!"), ("if x", ": pass")]
LONGEST = 9


def request(engine, prompt, suffix, **fields):
    body = {"prompt": prompt, "suffix": suffix, "max_tokens": LONGEST, "seed": 3} | fields
    call = parse_request("/v1/completions", body, engine.input_processor, "tiny")
    (parent,) = call.requests
    engine.add(parent)
    return call, parent.id


def replies(engine, requests):
    outputs = {}
    while engine.has_work:
        outputs |= {output.request_id: output for output in engine.step()}
    return [call.response("id", [outputs[request_id]]) for call, request_id in requests]


def surest_length(llm, prompt, suffix, shortest=1, cfg_scale=0):
    """From plain forwards, outside the engine."""
    before, after = (llm.engine.tokenizer.encode(text) for text in (prompt, suffix))
    mask, first = llm.engine.scheme.mask_id, len(before) - llm.engine.scheme.shift

    def entropy(length):
        ids = before + [mask] * length + after
        logits = raw_logits(llm.engine.model, ids)
        logits = logits + cfg_scale * (logits - raw_logits(llm.engine.model, [mask] * len(ids)))
        return torch.distributions.Categorical(logits=logits[first : first + length]).entropy().mean()

    return min(range(shortest, LONGEST + 1), key=entropy)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llada", {"temperature": 1, "n": 2, "logprobs": 1}),
        ("llada", {"cfg_scale": 1.5}),
        ("llada", {"approximate_cache": "dual", "block_size": 2}),
        ("dream", {"temperature": 0.5, "top_k": 4}),
    ],
)
def test_the_length_with_the_least_entropy_is_filled_as_offline(family, settings):
    llm, lengths = llm_of(family), set()
    found = replies(llm.engine, [request(llm.engine, *text, **settings) for text in TEXTS])
    for (prompt, suffix), reply in zip(TEXTS, found, strict=True):
        lengths.add(length := surest_length(llm, prompt, suffix, cfg_scale=settings.get("cfg_scale", 0)))
        answers = llm.infill(f"{prompt}<gap:{length}>{suffix}", SamplingParams(seed=3, **settings))[0].outputs
        assert [choice["text"] for choice in reply["choices"]] == [answer.fills[0] for answer in answers]
        assert reply["usage"]["completion_tokens"] == length * len(answers)
        assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop" if length < LONGEST else "length"}
    assert len(lengths) > 1


def test_min_tokens_is_the_shortest_length_tried():
    llm = llm_of("llada")
    found = replies(llm.engine, [request(llm.engine, *text, min_tokens=7) for text in TEXTS])
    assert [reply["usage"]["completion_tokens"] for reply in found] == [surest_length(llm, *text, 7) for text in TEXTS]
    with pytest.raises(ParameterError, match="min_tokens must be at most max_tokens, 9; got 10"):
        request(llm.engine, *TEXTS[0], min_tokens=10)


@pytest.mark.parametrize(("prompt", "text"), [("if x:\n", "    "), ("if x:\n\t", "    "), ('"', "    "), ("a ", "   ")])
def test_only_a_space_that_the_prompt_ends_with_is_dropped_from_the_fill(prompt, text):
    llm = llm_of("llada")
    spaces = {"allowed_token_ids": llm.engine.tokenizer.encode(" ")}
    (reply,) = replies(llm.engine, [request(llm.engine, prompt, "b", min_tokens=4, max_tokens=4, **spaces)])
    (output,) = llm.infill(f"{prompt}<gap:4>b", SamplingParams(**spaces))
    assert reply["choices"][0]["text"] == output.outputs[0].fills[0] == text


def test_a_trajectory_needs_a_known_length():
    with pytest.raises(ParameterError, match="set min_tokens equal to max_tokens"):
        request(llm_of("llada").engine, *TEXTS[0], return_trajectory=True)


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.5, "presence_penalty": 1}, {"cfg_scale": 1}])
def test_preemption_at_every_step_changes_nothing(settings):
    engine = tiny_llm(DATA / "llada", page_size=4).engine
    (expected,) = replies(engine, [request(engine, *TEXTS[0], **settings)])
    call, _ = request(engine, *TEXTS[0], **settings)
    while not (outputs := engine.step()):
        engine.scheduler.preempt(next(reversed(engine.scheduler.running.values())))
    assert call.response("id", outputs)["choices"] == expected["choices"]
