"""A thought is free, and the grammar starts with the answer."""

import re

import pytest

from tests.diffusion_gemma import tiny
from tests.reasoning.support import TURNS, chat_model
from tests.sampler.grammar.support import Bias, wanting
from tests.support import tiny_llm
from unmask import SamplingParams

CHAT = [{"role": "user", "content": "?"}]
FORM = {"regex": "[0-9]{2}|<t"}


@pytest.fixture(scope="module", params=["text", "tokens", "special", "opened"])
def thinker(request, tmp_path_factory, llm_of):
    """An LLM, and how its thoughts open and close."""
    if request.param == "special":
        return llm_of("diffusion_gemma"), "<|channel>thought\n", "<channel|>"
    opened = request.param == "opened"
    template = TURNS + ("{% if add_generation_prompt %}<think>{% endif %}" if opened else "{# <think> #}")
    folder = chat_model(tmp_path_factory.mktemp("thinker"), template, request.param == "tokens")
    return tiny_llm(folder, logits_processors=[Bias]), "" if opened else "<think>", "</think>"


def say(llm, text, form=FORM, **settings):
    """The answer of a model that wants to write this text."""
    prompt = llm.prompts.chat(CHAT, enable_thinking=True)
    extra_args = wanting(llm, prompt.token_ids, text)
    extra_args["wants"][-1] = tiny.ID["<turn|>"]
    params = SamplingParams(structured_outputs=form, max_tokens=64, temperature=0, extra_args=extra_args, **settings)
    return llm.generate([prompt], params)[0].outputs[0]


@pytest.mark.parametrize("skip", [True, False])
def test_a_valid_answer_after_a_thought_is_unchanged(thinker, skip):
    llm, opener, closer = thinker
    text = f"{opener}so </ x < 3{closer}\n\n 42"
    free, held = say(llm, text, None, skip_special_tokens=skip), say(llm, text, skip_special_tokens=skip)
    assert (held.reasoning, held.text, held.finish_reason) == ("so </ x < 3", "42", "stop")
    assert held.token_ids == free.token_ids and held.forwards <= free.forwards


@pytest.mark.parametrize("logprobs", [None, 0])
@pytest.mark.parametrize("ending", ["{closer}\nSure! 42", "{closer}", ""])
def test_an_answer_follows_the_thought_however_the_model_would_end(thinker, ending, logprobs):
    llm, opener, closer = thinker
    answer = say(llm, opener + "hmm" + ending.format(closer=closer), logprobs=logprobs)
    assert (answer.reasoning, answer.finish_reason) == ("hmm", "stop")
    assert re.fullmatch(FORM["regex"], answer.text)


@pytest.mark.parametrize("text", ["17", "<t", "<th", "no"])
def test_a_model_need_not_think(thinker, text):
    llm, opener, _ = thinker
    answer = say(llm, text)
    assert answer.finish_reason == "stop" and re.fullmatch(FORM["regex"], answer.text)
    if opener and re.fullmatch(FORM["regex"], text):
        assert (answer.reasoning, answer.text) == (None, text)


def test_white_space_that_the_output_drops_is_not_part_of_the_answer(thinker):
    llm, opener, closer = thinker
    assert say(llm, f"{opener}hmm{closer}\u3000abc", {"regex": "(?s).{3}"}).text == "abc"


def test_a_hybrid_model_thinks_as_it_would_without_a_grammar():
    llm, chat = tiny_llm("demo-reasoning", max_model_len=None), [{"role": "user", "content": "What is 3 + 4 * 2?"}]
    free, held = (
        llm.chat(chat, SamplingParams(structured_outputs=form))[0].outputs[0] for form in (None, {"regex": "=[0-9]{2}"})
    )
    assert held.thoughts == free.thoughts != []
    assert held.finish_reason == "stop" and re.fullmatch("=[0-9]{2}", held.text)
