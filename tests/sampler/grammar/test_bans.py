"""`bad_words` and `allowed_token_ids` beside a grammar."""

import random
import re

import pytest

from tests.sampler.grammar.support import FAMILIES, encode, random_settings, wanting
from unmask import SamplingParams


def answers(llm, family, count=8, **settings):
    rng = random.Random(family)
    own = {"hybrid": {"thinking": False}}.get(family, {})
    ways = [random_settings(family, rng) | own for _ in range(count)]
    ways = [way | {"mode": "autoregressive"} if "mode" in way else way for way in ways]  # Speculation bans no word.
    params = [SamplingParams(**way, max_tokens=24, **settings) for way in ways]
    return [output.outputs[0] for output in llm.generate([[1]] * count, params)]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_valid_and_has_only_allowed_tokens_and_no_bad_word(llm_of, family):
    llm = llm_of(family)
    allowed = [encode(llm, letter)[0] for letter in "abcd!-"]
    settings = {"allowed_token_ids": allowed, "bad_words": ["d", "ab", "cc", "bba"]}
    for answer in answers(llm, family, structured_outputs={"regex": "[a-z]{5}-[a-z]{5}"}, **settings):
        assert answer.finish_reason == "stop", answer.error
        assert re.fullmatch("[abc]{5}-[abc]{5}", answer.text) and not re.search("ab|cc|bba", answer.text)


@pytest.mark.parametrize("family", ["sdar", "llada2_1", "dream", "autoregressive", "diffusion_gemma"])
@pytest.mark.parametrize("by_words", [True, False])
def test_a_banned_choice_is_not_begun(llm_of, family, by_words):
    llm = llm_of(family)
    ban = {"bad_words": ["yes"]} if by_words else {"allowed_token_ids": [encode(llm, c)[0] for c in "yeno"]}
    form, extra_args = {"choice": ["yes", "no"]}, wanting(llm, [1], "yes")
    held = answers(llm, family, 4, structured_outputs=form, extra_args=extra_args, **ban)
    assert [(answer.text, answer.finish_reason) for answer in held] == [("no", "stop")] * 4


def test_bans_that_leave_no_valid_answer_are_named(llm_of):
    (answer,) = answers(llm_of("sdar"), "sdar", 1, structured_outputs={"regex": "[0-9] no"}, bad_words=["no"])
    assert "bad_words and allowed_token_ids leave no way" in answer.error
