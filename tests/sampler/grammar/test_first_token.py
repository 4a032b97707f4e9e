"""A rejected first token costs no forward, and the spare that makes it so changes no valid answer."""

import random
import re
from collections import Counter
from math import log

import pytest

from tests.sampler.grammar.support import FAMILIES, encode, random_settings
from unmask import LLM, SamplingParams
from unmask.decoders.constrained import Constrained
from unmask.demo.tasks import TASKS
from unmask.sampler.output import Proposals


def answers(llm, prompts, settings, regex=None):
    form = {"structured_outputs": {"regex": regex}} if regex else {}
    return [output.outputs[0] for output in llm.generate(prompts, [SamplingParams(**s | form) for s in settings])]


def favouring(llm, characters, amount):
    return {encode(llm, character)[0]: amount for character in characters}


def test_the_demo_takes_no_more_forwards_and_waits_than_free_when_each_first_token_is_rejected(monkeypatch):
    llm, waits, to_host = LLM("demo"), [], Proposals.to_host
    monkeypatch.setattr(Proposals, "to_host", lambda proposals: waits.append(1) or to_host(proposals))
    prompts = [llm.prompts.chat([{"role": "user", "content": each.prompt}]) for each in TASKS["reverse"].unseen(12)]
    held = answers(llm, prompts, [{}] * 12, "[0-9][a-z]+")
    assert len(waits) == llm.engine.stats().forwards
    for free, answer in zip(answers(llm, prompts, [{}] * 12), held, strict=True):
        assert answer.text[0].isdigit() and (answer.text[1:], answer.forwards) == (free.text[1:], free.forwards)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_spare_changes_no_valid_answer_even_with_filters_and_penalties(llm_of, family):
    """The mask leaves out the letters, so it would change both draws and confidences."""
    llm, rng = llm_of(family), random.Random(family)
    bias = favouring(llm, "0123456789", 14.0) | favouring(llm, "abc", 13.0)
    extras = [{}, {"top_k": 12}, {"top_p": 0.95}, {"min_tokens": 2}]
    extras += [] if family in ("diffusion_gemma", "nemotron") else [{"repetition_penalty": 1.02}]
    settings = [
        random_settings(family, rng) | rng.choice(extras) | {"max_tokens": 4, "logit_bias": bias} for _ in range(32)
    ]
    prompts = [rng.choices(range(20, 250), k=3) for _ in settings]
    pairs = zip(answers(llm, prompts, settings), answers(llm, prompts, settings, "[0-9]+"), strict=True)
    valid = [(free, held) for free, held in pairs if re.fullmatch("[0-9]+", free.text)]
    assert len(valid) >= 5
    for free, held in valid:
        assert (held.token_ids, held.commit_steps, held.forwards) == (free.token_ids, free.commit_steps, free.forwards)


@pytest.mark.parametrize("family", ["sdar", "llada", "dream", "fast_dllm_v2", "nemotron", "autoregressive"])
def test_a_spare_is_the_token_that_running_the_step_again_would_give(llm_of, monkeypatch, family):
    llm = llm_of(family)
    common = {"max_tokens": 5, "logit_bias": favouring(llm, "x", 100.0)}
    common |= {} if family == "autoregressive" else {"commit": "left_to_right"}
    draws = [{"temperature": 0.0}, {"temperature": 2.0}, {"temperature": 2.0, "top_k": 3, "repetition_penalty": 1.3}]
    settings = [common | draw | {"seed": seed} for draw in draws for seed in range(3)]
    prompts = [[40 + number, 41, 42] for number in range(len(settings))]
    with_spares = answers(llm, prompts, settings, "[0-9]+")
    alone = [answers(llm, [prompt], [own], "[0-9]+")[0] for prompt, own in zip(prompts, settings, strict=True)]
    assert [answer.token_ids for answer in alone] == [answer.token_ids for answer in with_spares]
    monkeypatch.setattr(Constrained, "_may_use_spare", lambda self: False)
    for answer, again in zip(with_spares, answers(llm, prompts, settings, "[0-9]+"), strict=True):
        assert (answer.token_ids, answer.forwards) == (again.token_ids, again.forwards - 1)


def test_first_tokens_follow_the_models_distribution_among_the_allowed_ones(llm_of):
    """Half the free draws give "c". A spare from the same draw would then always be "b"."""
    llm, count = llm_of("autoregressive"), 300
    own = {}
    for letter in "abc":
        (token,) = encode(llm, letter)
        scored = llm.generate([[40, token]], SamplingParams(max_tokens=1, prompt_logprobs=0))[0]
        own[token] = scored.prompt_logprobs[1][token].logprob
    shares = dict(zip(own, (0.25, 0.25, 0.5), strict=True))
    bias = {token: 30 + log(share) - own[token] for token, share in shares.items()}
    settings = [{"max_tokens": 1, "temperature": 1.0, "seed": seed, "logit_bias": bias} for seed in range(count)]
    drawn = Counter(answer.text for answer in answers(llm, [[40]] * count, settings, "[ab]"))
    assert drawn["a"] / count == pytest.approx(0.5, abs=0.09)


def test_a_spare_is_never_a_token_that_a_processor_has_banned(llm_of):
    llm = llm_of("sdar")
    bias = favouring(llm, "x", 30.0) | favouring(llm, "!?", -float("inf"))
    (answer,) = answers(llm, [[40]], [{"commit": "left_to_right", "extra_args": {"bias": bias}}], "[!?]")
    assert (answer.finish_reason, answer.text) == ("error", "")
