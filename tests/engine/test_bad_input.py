"""A bad argument is refused by name before any work starts, and the engine stays usable."""

import math
import re

import numpy as np
import pytest

from tests.support import SDAR, assert_conforms, load_cases, run_cases, tiny_llm
from unmask import LLM, ContextLengthError, ParameterError, SamplingParams
from unmask.kernels import cpu

CASES = load_cases("sdar")[:2]


@pytest.fixture(scope="module")
def shared_llm():
    return tiny_llm(max_model_len=64, max_num_batched_tokens=32)


@pytest.fixture
def llm(shared_llm):
    forwards = shared_llm.engine.stats().forwards
    yield shared_llm
    assert shared_llm.engine.stats().forwards == forwards and not shared_llm.engine.has_work
    assert_conforms(CASES, run_cases(shared_llm, CASES))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([1, 320], "token id 320, outside the vocabulary"),
        ([-1], "token id -1, outside the vocabulary"),
        ([1.5], "string or a list of token ids"),
        ([True], "string or a list of token ids"),
        (None, "string or a list of token ids"),
        (b"bytes", "string or a list of token ids"),
        ("lone \ud800", "not valid Unicode"),
        ([1] * 64, "maximum context length is 64 tokens"),
        pytest.param("x" * 10**7, "10000000 characters", id="huge"),
    ],
)
def test_a_bad_prompt_stops_the_whole_call(llm, prompt, cause):
    with pytest.raises(ParameterError, match=f"prompt 2 of 2: .*{cause}") as caught:
        llm.generate(["fine", prompt])
    assert isinstance(caught.value, ContextLengthError) == ("context" in str(caught.value))


@pytest.mark.parametrize(
    "messages",
    [
        [[]],
        "hello",
        [{"content": "x"}],
        [{"role": "user"}],
        [{"role": "user", "content": 3}],
        [{"role": "user", "content": [{"type": "audio"}]}],
    ],
)
def test_a_bad_conversation(llm, messages):
    with pytest.raises(ParameterError) as caught:
        llm.chat(messages)
    assert caught.value.param == "messages"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (0, -1, 1.5, "8", True)],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf, "hot", 10**400)],
        *[("apd_aggressiveness", value) for value in (-0.1, 1.1, math.nan)],
        *[
            ("top_p", 0),
            ("top_p", 1.5),
            ("top_k", -2),
            ("repetition_penalty", 0),
            ("n", 0),
            ("n", None),
            ("seed", 2**64),
        ],
        *[("stop", [""]), ("stop", [1]), ("stop_token_ids", ["a"]), ("logprobs", 65), ("ignore_eos", "yes")],
        *[("block_size", 0), ("steps", 0), ("commit", "best"), ("threshold", 1.1), ("rank_by", "luck")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_out_of_range(name, value):
    with pytest.raises(ParameterError, match=f"^{name} must") as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


def test_settings_take_the_types_that_people_have_at_hand():
    loose = SamplingParams(max_tokens=np.int64(5), temperature=1, top_p=np.float32(0.5), stop="end", stop_token_ids={3})
    assert loose == SamplingParams(max_tokens=5, temperature=1.0, top_p=0.5, stop=["end"], stop_token_ids=[3])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("threshold", {"commit": "static", "threshold": 0.5}),
        ("apd_aggressiveness", {"apd_aggressiveness": 0.5}),
        ("delay_endings", {"delay_endings": True}),
        ("rank_by", {"commit": "left_to_right", "rank_by": "margin"}),
        ("max_edit_steps", {"max_edit_steps": 2}),
        ("prompt_logprobs", {"prompt_logprobs": 1}),
        ("canvas_token_ids", {"canvas_token_ids": [1]}),
        ("stop_token_ids", {"stop_token_ids": [320]}),
        ("extra_args", {"extra_args": {"cap": 1}}),
        ("block_size", {"block_size": 48}),
    ],
)
def test_a_setting_that_cannot_be_honoured(llm, name, settings):
    with pytest.raises(ParameterError, match=name) as caught:
        llm.generate("a", SamplingParams(**settings))
    assert caught.value.param == name


def test_sampling_params_must_match_the_prompts(llm):
    with pytest.raises(ParameterError, match="2 sampling_params for 1 prompts"):
        llm.generate(["a"], [SamplingParams()] * 2)
    with pytest.raises(ParameterError, match="expected SamplingParams; got dict"):
        llm.generate("a", {"max_tokens": 3})
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"page_sise": 4}, "did you mean 'page_size'"),
        ({"page_size": 0}, "page_size must be"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "meta"}, "holds no values"),
        ({"device": "cuda:99"}, "'cuda:99' is not there"),
        ({"device": "cpu", "backend": "cpu", "dtype": "float16"}, "computes in float32"),
        ({"quantization": "awq"}, "'nvfp4'; got 'awq'"),
        ({"max_model_len": 5000}, "past the model's context of 4096"),
        ({"num_pages": 10**12}, "num_pages=1000000000000 needs"),
        ({"revision": "main"}, "revision applies to Hub models"),
        ({"variant": "2.1"}, "has no variant '2.1'"),
        ({"sampler_mixins": [dict]}, "dict has no postprocess"),
    ],
)
def test_a_bad_engine_option(options, cause):
    with pytest.raises(ParameterError, match=re.escape(cause)):
        LLM(SDAR, **options)


def test_without_the_cpu_library_the_engine_says_so_and_still_answers(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "unavailable", lambda: "it was not built")
    llm = tiny_llm(backend="auto")
    assert "reference backend" in caplog.text and "it was not built" in caplog.text
    assert_conforms(CASES, run_cases(llm, CASES))
