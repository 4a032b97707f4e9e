"""The built-in model, through the engine."""

import pytest

from unmask import LLM, SamplingParams
from unmask.demo.tasks import TASKS
from unmask.models.loading.folder import BUILT_IN


@pytest.fixture(scope="module")
def llm():
    return LLM("demo", device="cpu")


def accuracy(problems, outputs):
    return sum(p.check(o.outputs[0].text) for p, o in zip(problems, outputs, strict=True)) / len(problems)


def test_every_built_in_model_is_small():
    sizes = [sum(file.stat().st_size for file in config.parent.iterdir()) for config in BUILT_IN.glob("*/config.json")]
    assert 0 < max(sizes) <= 8 * 10**6


@pytest.mark.parametrize("chat", [False, True])
def test_unseen_fixed_answer_prompts_at_three_tokens_a_forward(llm, chat):
    problems = [problem for task in TASKS.values() if task.fixed_answer for problem in task.unseen(100)]
    prompts = [problem.prompt for problem in problems]
    outputs = llm.chat([[{"role": "user", "content": p}] for p in prompts]) if chat else llm.generate(prompts)
    assert accuracy(problems, outputs) >= 0.95
    assert sum(len(o.outputs[0].text) for o in outputs) >= 3 * sum(o.metrics.forwards for o in outputs)


def test_committing_too_much_at_once_costs_accuracy(llm):
    problems = [problem for task in TASKS.values() if not task.fixed_answer for problem in task.unseen(40)]
    prompts = [problem.prompt for problem in problems]
    careful, hasty = (
        accuracy(problems, llm.generate(prompts, SamplingParams(commit="static", steps=s))) for s in (8, 1)
    )
    assert careful > 0.8 and hasty < careful - 0.3
