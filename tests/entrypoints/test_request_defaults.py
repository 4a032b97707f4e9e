"""`override_generation_config`: a request gets what it would get by sending those of the defaults that go with it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import DATA, SDAR, tiny_llm, token_ids
from unmask import LLM, ParameterError, SamplingParams
from unmask.decoders.base import Scheme
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.protocol.parse import parse_request

APD = {"commit": "apd", "apd_aggressiveness": 0.5}
CHOICE = {"structured_outputs": {"choice": ["a", "b"]}}
LLADA = DATA / "llada"


@pytest.mark.parametrize(
    ("folder", "defaults", "cases"),
    [
        (
            SDAR,
            {"commit": "threshold", "threshold": 0.1, "min_tokens_per_step": 2},
            [
                ({}, {"commit": "threshold", "threshold": 0.1, "min_tokens_per_step": 2}),
                ({"threshold": 0.7}, {"commit": "threshold", "min_tokens_per_step": 2}),
                ({"commit": "static"}, {"min_tokens_per_step": 2}),
                ({"commit": "entropy_bound"}, {}),
                ({"steps": 1}, {"commit": "threshold", "threshold": 0.1}),
            ],
        ),
        (SDAR, APD, [({"delay_endings": True}, APD), ({"threshold": 0.2}, {})]),
        (SDAR, {"commit": "refine", "steps": 3}, [({"commit": "refine"}, {"steps": 3}), ({"commit": "static"}, {})]),
        (
            SDAR,
            {"stop": ["zz"], "min_tokens": 6, "top_k": 3},
            [({"max_tokens": 2}, {"stop": ["zz"], "top_k": 3}), (CHOICE, {"top_k": 3})],
        ),
        (LLADA, {"cfg_scale": 1.0}, [({}, {"cfg_scale": 1.0}), ({"approximate_cache": "prefix"}, {})]),
    ],
)
def test_a_default_applies_or_gives_way(folder, defaults, cases):
    llm, plain = tiny_llm(folder, override_generation_config=defaults | {"max_new_tokens": 8}), tiny_llm(folder)
    for own, kept in cases:
        sent, whole = SamplingParams(seed=1, **own), SamplingParams(seed=1, **{"max_tokens": 8} | kept | own)
        assert llm.inputs.prepare("hi", sent).params == plain.inputs.resolve(whole)
        assert token_ids(llm.generate("hi", sent)) == token_ids(plain.generate("hi", whole))
    with pytest.raises(ParameterError, match=r"^threshold cannot be honoured"):
        llm.generate("hi", SamplingParams(commit="static", threshold=0.5))


def test_gaps_and_scores_keep_their_own_settings():
    defaults = {"max_tokens": 1, "stop": list("abcdefghijklmnopqrstuvwxyz "), "temperature": 0}
    llm, plain = tiny_llm(LLADA, override_generation_config=defaults), tiny_llm(LLADA)
    assert token_ids(llm.infill("a <gap:6> b")) == token_ids(plain.infill("a <gap:6> b", SamplingParams(temperature=0)))
    blocks, seeded = tiny_llm(override_generation_config={"block_size": 2}), SamplingParams(seed=1)
    assert blocks.score("a", "b c d e", seeded, samples=2) == tiny_llm().score("a", "b c d e", seeded, samples=2)


def test_a_chats_own_switch_outranks_the_default_for_thinking():
    llm = LLM("demo-reasoning", device="cpu", override_generation_config={"thinking": False})
    prepare, turn = llm.inputs.prepare, [{"role": "user", "content": "1+2"}]
    assert prepare(llm.prompts.chat(turn)).params.thinking is False
    assert prepare(llm.prompts.chat(turn, enable_thinking=True)).params.thinking is True


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [
        ({"treshold": 0.5}, "did you mean 'threshold'"),
        ({"threshold": 2}, "threshold must be"),
        ({"seed": 1}, "use the engine's seed"),
        ({"n": 2}, "n is for each request"),
        ({"commit": "static", "threshold": 0.5}, "threshold cannot be honoured"),
        ({"stop_token_ids": [10**6]}, "outside the vocabulary"),
    ],
)
def test_defaults_that_no_request_could_use_stop_the_start(defaults, cause):
    with pytest.raises(ParameterError, match=f"^override_generation_config: .*{cause}"):
        tiny_llm(override_generation_config=defaults)


def test_a_default_that_makes_a_request_too_large_gives_way():
    llm = tiny_llm(LLADA, num_pages=12, override_generation_config={"max_tokens": 180, "min_tokens": 150, "top_k": 3})
    short, long = (llm.inputs.prepare([1] * length).params for length in (4, 40))
    assert (short.max_tokens, short.min_tokens, short.top_k) == (180, 150, 3)
    assert (long.max_tokens, long.min_tokens, long.top_k) == (128, 0, 3)  # the family's length is below min_tokens


@pytest.mark.parametrize(
    "own", [{}, {"commit": "static"}, {"logprobs": True, "response_format": {"type": "json_object"}}]
)
def test_a_chat_request_is_resolved_once(own, monkeypatch):
    defaults = {"commit": "threshold", "threshold": 0.5, "temperature": 0.3, "top_k": 4, "top_p": 0.9}
    engine, made, apply = tiny_llm(override_generation_config=defaults).engine, [], RequestDefaults.apply
    monkeypatch.setattr(RequestDefaults, "apply", lambda *given: made.append(1) or apply(*given))
    body = {"messages": [{"role": "user", "content": "hi"}], **own}
    (parent,) = parse_request("/v1/chat/completions", body, engine.input_processor, "tiny").requests
    assert len(made) == 1
    assert (parent.params.top_k, parent.params.max_tokens) == (4, 256 - len(parent.prompt.token_ids))


def test_equal_settings_are_resolved_once_and_no_request_sees_anothers(monkeypatch):
    inputs, made = tiny_llm().inputs, []
    resolve = Scheme.resolve
    monkeypatch.setattr(Scheme, "resolve", lambda *given: made.append(1) or resolve(*given))
    sent = SamplingParams(max_tokens=4, stop=["a"], commit="static", steps=2, seed=1, cache_salt="mine")
    first = inputs.prepare([1], sent).params
    assert first.stop == ("a",)  # which nobody can edit
    first.temperature = 7
    second = inputs.prepare([2], replace(sent, seed=2, cache_salt=None)).params
    assert len(made) == 1
    assert (first.seed, first.cache_salt, second.seed, second.cache_salt) == (1, "mine", 2, None)
    assert second.temperature != 7
    sent.stop.append("b")
    assert inputs.prepare([1], sent).params.stop == ("a", "b")
    biased = [inputs.prepare([1], SamplingParams(logit_bias={5: 1})).params for _ in range(2)]
    assert biased[0].logit_bias is not biased[1].logit_bias


@pytest.mark.parametrize("defaults", [None, {"logit_bias": {3: 1}}])
def test_requests_with_equal_settings_share_nothing_that_can_change(defaults):
    inputs = tiny_llm(override_generation_config=defaults).inputs
    first, second = (vars(inputs.prepare([1, 2], SamplingParams(stop_token_ids=[4])).params) for _ in range(2))
    assert not [name for name, value in first.items() if isinstance(value, list | dict) and value is second[name]]


def test_a_seed_does_not_depend_on_how_an_earlier_request_spelled_equal_settings():
    fresh, used = tiny_llm(seed=1).inputs, tiny_llm(seed=1).inputs
    used.prepare([3], SamplingParams(stop=[np.str_("x")], commit=np.str_("static"), temperature=np.int64(1)))
    params = SamplingParams(stop=["x"], commit="static", temperature=1.0)
    assert len({inputs.prepare([1, 2], params).answers[0].decoder.request.seed for inputs in (fresh, used)}) == 1
