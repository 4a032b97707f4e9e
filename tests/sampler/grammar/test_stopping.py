"""The settings that decide where an answer ends, beside a grammar."""

import random
import re

import pytest

from tests.sampler.grammar.support import FAMILIES, random_settings, wanting
from unmask import ParameterError, SamplingParams

OBJECT = {"json_object": True}


@pytest.mark.parametrize("family", ["sdar", "autoregressive", "diffusion_gemma"])
@pytest.mark.parametrize(
    ("form", "wanted", "stop", "text", "reason"),
    [
        (OBJECT, '{"a":1}', "Observation:", '{"a":1}', "stop"),
        (OBJECT, ' {"a":1} \n\n', "\n\n", ' {"a":1} ', "stop"),
        (OBJECT, '{"a":1}', "}", '{"a":1', "length"),
        ({"regex": "[a-zé ]{3,}"}, "thé end", " e", "thé", "stop"),
        ({"regex": "[a-zé ]{4,}"}, "thé end", " e", "thé", "length"),
        ({"choice": ["all forced"]}, "no", "for", "all ", "length"),
    ],
)
def test_a_stop_string_ends_with_stop_only_after_a_whole_answer(llm_of, family, form, wanted, stop, text, reason):
    llm = llm_of(family)
    params = SamplingParams(structured_outputs=form, stop=stop, max_tokens=16, extra_args=wanting(llm, [1], wanted))
    answer = llm.generate([[1]], params)[0].outputs[0]
    assert (answer.text, answer.finish_reason) == (text, reason)


@pytest.mark.parametrize("family", FAMILIES)
def test_min_tokens_holds_until_the_grammar_allows_only_a_stop(llm_of, family):
    llm, rng = llm_of(family), random.Random(family)
    eager = {"min_tokens": 6, "max_tokens": 16, "extra_args": {"bias": dict.fromkeys(llm.engine.scheme.stop_ids, 99.0)}}
    cases = [(regex, length, top) for regex, length in (("[#%]+", 6), ("[#%]{1,3}", 3)) for top in (None, 0)]
    plain = {"thinking": False} if family == "hybrid" else {}
    params = [
        SamplingParams(
            structured_outputs={"regex": regex}, logprobs=top, **eager | random_settings(family, rng) | plain
        )
        for regex, _, top in cases
    ]
    for (regex, length, _), output in zip(cases, llm.generate([[50, 51]] * len(cases), params), strict=True):
        answer = output.outputs[0]
        assert answer.finish_reason == "stop" and re.fullmatch(regex, answer.text), answer.error
        assert len(answer.token_ids) >= length


def test_a_special_stop_token_ends_only_a_whole_answer(llm_of):
    llm = llm_of("sdar")
    params = SamplingParams(
        structured_outputs={"regex": "[a-c]{3,}"}, stop_token_ids=[309], extra_args={"bias": {309: 99.0}}
    )
    answer = llm.generate([[1]], params)[0].outputs[0]
    assert (len(answer.text), answer.stop_reason) == (3, 309)


@pytest.mark.parametrize("settings", [{"stop_token_ids": [60]}, {"ignore_eos": True}], ids=str)
def test_a_setting_that_could_break_the_form_is_refused(llm_of, settings):
    with pytest.raises(ParameterError, match="structured_outputs") as caught:
        llm_of("sdar").generate([[1]], SamplingParams(structured_outputs=OBJECT, **settings))
    assert [caught.value.param] == list(settings)


@pytest.mark.parametrize("stop", [[], ""])
def test_neutral_settings_are_not_refused(llm_of, stop):
    neutral = {"stop": stop, "stop_token_ids": [], "bad_words": [], "ignore_eos": False, "min_tokens": 0}
    params = SamplingParams(structured_outputs={"choice": ["a"]}, **neutral)
    assert llm_of("sdar").generate([[1]], params)[0].outputs[0].text == "a"
