"""A chat model with think tags fills the same fields as a hybrid reasoner."""

import pytest

from tests.reasoning.support import TURNS, chat_model, reciting
from unmask import ParameterError, SamplingParams

SWITCHED = TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}"
HI, PROMPT = [{"role": "user", "content": "hi"}], "<|turn>user\nhi<turn|><|turn>assistant\n"


@pytest.mark.parametrize(("tags_are_tokens", "opener", "closer"), [(True, 1, 1), (False, 7, 8)])
def test_the_thought_its_ending_and_the_phases(tmp_path, tags_are_tokens, opener, closer):
    llm = reciting(chat_model(tmp_path, SWITCHED, tags_are_tokens), PROMPT + "<think>hmm</think>Yes<turn|>")
    whole, cut = (llm.chat(HI, SamplingParams(max_tokens=limit))[0].outputs[0] for limit in (64, opener + 2))
    for answer, expected in ((whole, (opener + 3 + closer, "hmm", True, "Yes")), (cut, (opener + 2, "hm", False, ""))):
        (thought,) = answer.thoughts
        assert (thought.size, thought.text, answer.thinking_ended_itself, answer.text) == expected
        tokens = {name: phase.tokens for name, phase in answer.phases.items()}
        assert tokens == {"thinking": thought.size, "answer": len(answer.text) + (answer.finish_reason == "stop")}


def test_the_setting_switches_the_template(tmp_path):
    llm = reciting(chat_model(tmp_path, SWITCHED), PROMPT + "<think></think>Yes<turn|>")
    on, off = llm.chat([HI, HI], [SamplingParams(thinking=thinking) for thinking in (True, False)])
    assert (on.prompt, off.prompt) == (PROMPT, PROMPT + "<think></think>")
    answer = off.outputs[0]
    assert (answer.text, answer.thoughts, answer.thinking_ended_itself, list(answer.phases)) == (
        "Yes",
        [],
        None,
        ["answer"],
    )


def test_a_template_that_always_thinks_cannot_be_switched_off(tmp_path):
    llm = reciting(chat_model(tmp_path, TURNS + "<think>"), PROMPT + "<think>hm</think>Yes<turn|>")
    assert llm.chat(HI)[0].outputs[0].reasoning == "hm"
    with pytest.raises(ParameterError, match="thinking cannot be honoured"):
        llm.chat(HI, SamplingParams(thinking=False))
