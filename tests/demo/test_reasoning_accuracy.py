"""The built-in reasoning model, through the engine."""

import re

import pytest

from unmask import LLM, SamplingParams
from unmask.demo.arithmetic import EXAMPLES, unseen, work_out
from unmask.reasoning import Ledger

PROBLEMS = unseen(60)
PROMPTS = [problem.prompt for problem in PROBLEMS]


@pytest.fixture(scope="module")
def llm():
    return LLM("demo-reasoning", device="cpu")


def accuracy(outputs):
    return sum(p.check(o.outputs[0].text) for p, o in zip(PROBLEMS, outputs, strict=True)) / len(PROBLEMS)


def test_the_documented_examples_take_a_thought_per_step_in_the_smallest_block_that_holds_it(llm):
    answers = [output.outputs[0] for output in llm.generate(list(EXAMPLES))]
    for problem, answer in zip(map(work_out, EXAMPLES), answers, strict=True):
        assert tuple(thought.text for thought in answer.thoughts) == problem.steps
        assert answer.text == f"The answer is \\boxed{{{problem.value}}}"
    assert [[thought.size for thought in answer.thoughts] for answer in answers] == [[6, 12], [6, 6, 12, 6]]


def test_unseen_plain_prompts(llm):
    assert accuracy(llm.generate(PROMPTS)) >= 0.95


def test_unseen_chat_turns_in_words_and_with_spaces(llm):
    spaced = [re.sub(r"[-+*]", r" \g<0> ", prompt) for prompt in PROMPTS]
    assert accuracy(llm.chat([[{"role": "user", "content": f"What is {chain}?"}] for chain in spaced])) >= 0.95


def test_unseen_chat_turns_after_notes_and_an_earlier_exchange(llm):
    ledger = Ledger(system="Be brief.", keep_last=3)
    for question in EXAMPLES:
        ledger.record(question, llm.chat([ledger.messages(question)])[0].outputs[0])
    assert ledger.notes() == ["7+5=12; 12-3*2=12-6=6"]
    assert accuracy(llm.chat([ledger.messages(prompt) for prompt in PROMPTS])) >= 0.9


def test_without_thinking_the_steps_are_the_text(llm):
    outputs = llm.generate(PROMPTS, SamplingParams(thinking=False, seed=0))
    right = [o.outputs[0].text == f": {'; '.join(p.steps)}." for p, o in zip(PROBLEMS, outputs, strict=True)]
    assert sum(right) >= 0.7 * len(PROBLEMS)
