"""SDAR's reference code and the engine give the same tokens, however the engine runs a request."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import SDAR, assert_conforms, drain, load_cases, run_cases, tiny_llm, token_ids
from unmask import SamplingParams

CASES = load_cases("sdar")
MASK = 311


@pytest.fixture(scope="module")
def uncached():
    return tiny_llm(enable_prefix_caching=False)


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=[case["name"] for case in cases])


@named(CASES)
def test_alone_with_no_forward_spent_on_storing(uncached, case):
    before = uncached.engine.stats().forwards
    (output,) = run_cases(uncached, [case])
    assert_conforms([case], [output])
    assert uncached.engine.stats().forwards - before == output.metrics.forwards == output.metrics.denoising_steps
    assert output.metrics.denoising_steps == case.get("min_denoising_steps", output.metrics.denoising_steps)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_in_one_batch_that_takes_as_many_forwards_as_its_slowest_request(backend):
    llm = tiny_llm(backend=backend)
    outputs = run_cases(llm, CASES)
    assert_conforms(CASES, outputs)
    assert llm.engine.stats().forwards == max(output.metrics.denoising_steps for output in outputs)


def test_on_the_triton_backend(device):
    llm = tiny_llm(backend="triton", device=device.type, dtype="float32")
    assert llm.engine.kernels.name == "triton"
    cases = CASES if device.type == "cuda" else sorted(CASES, key=lambda case: case["denoising_steps"])[:5]
    assert_conforms(cases, run_cases(llm, cases))  # the interpreter takes seconds for a forward


@pytest.mark.parametrize("page_size", [1, 2, 3, 4, 7, 64])
@pytest.mark.parametrize("rows", [32, 45, 4096])
def test_with_any_page_size_and_row_budget(page_size, rows):
    assert_conforms(CASES, run_cases(tiny_llm(page_size=page_size, max_num_batched_tokens=rows), CASES))


def test_a_tight_row_budget_delays_a_finished_block_and_never_stores_it_alone():
    cases = [case for case in CASES if case["params"]["block_size"] <= 8]
    llm = tiny_llm(max_num_batched_tokens=20)
    schedule, denoising, stored_alone = llm.engine.scheduler.schedule, set(), []

    def watched():
        windows = schedule()
        stored_alone.extend(w for w in windows if not w.whole and w.request.id in denoising)
        denoising.update(w.request.id for w in windows if w.whole)
        return windows

    llm.engine.scheduler.schedule = watched
    assert_conforms(cases, run_cases(llm, cases))
    assert len(denoising) == len(cases)
    assert not stored_alone


@pytest.mark.parametrize("caching", [True, False])
def test_under_preemption(caching):
    outputs = run_cases(tiny_llm(page_size=4, num_pages=26, enable_prefix_caching=caching), CASES)
    assert_conforms(CASES, outputs)
    assert sum(output.metrics.preemptions for output in outputs) > 3


@pytest.mark.parametrize("page_size", [1, 3, 4, 16])
def test_from_the_cache(page_size):
    llm = tiny_llm(page_size=page_size)
    run_cases(llm, CASES)
    outputs = run_cases(llm, CASES)
    assert_conforms(CASES, outputs)
    for case, output in zip(CASES, outputs, strict=True):
        length, block = len(case["prompt_token_ids"]), case["params"]["block_size"]
        assert output.num_cached_tokens == length // block * block // page_size * page_size


@named([case for case in CASES if "output_text" in case])
def test_from_text_to_text(uncached, case):
    params = SamplingParams(**case["params"])
    (output,) = (
        uncached.chat(case["messages"], params)
        if "messages" in case
        else uncached.generate(case["prompt_text"], params)
    )
    assert output.prompt_token_ids == case["prompt_token_ids"]
    assert output.outputs[0].text == case["output_text"]


@named([case for case in CASES if "trace" in case])
def test_every_step_commits_what_the_reference_does(uncached, case):
    (output,) = run_cases(uncached, [case])
    count = len(case["output_token_ids"])
    first_seen = [
        next(t for t, row in enumerate(case["trace"]) if row[i : i + 1] not in ([], [MASK])) for i in range(count)
    ]
    assert output.outputs[0].commit_steps == first_seen

    steps = uncached.stream([case["prompt_token_ids"]], SamplingParams(**case["params"]), "drafts")
    for (_, step), row in zip(steps, case["trace"], strict=True):
        answer = step.outputs[0]
        shown = answer.token_ids + [MASK if token.token_id is None else token.token_id for token in answer.draft]
        assert shown[: len(row)] == row[:count]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_first_step_logits(backend):
    expected = load_file(SDAR / "first_step.safetensors")
    name = json.loads((SDAR / "cases.json").read_text())["first_step"]["case"]
    (case,) = (case for case in CASES if case["name"] == name)
    engine = tiny_llm(backend=backend).engine
    engine.add(engine.input_processor.prepare(case["prompt_token_ids"], SamplingParams(**case["params"])))
    logits = torch.empty_like(expected["logits"][0])
    begun = engine.runner.forward(scheduled := engine.scheduler.schedule())
    engine.model.logits(engine.runner.finish(begun, scheduled, np.arange(len(logits))), logits)
    torch.testing.assert_close(logits, expected["logits"][0], atol=1e-3, rtol=0)


def test_edits_on_top_of_any_rule_leave_the_pool_whole(uncached):
    engine = uncached.engine
    for case in CASES:
        engine.add(
            engine.input_processor.prepare(
                case["prompt_token_ids"], SamplingParams(**case["params"], edit_threshold=0.3)
            )
        )
    edited = token_ids(drain(engine).values())
    assert sorted(edited) != sorted(token_ids(run_cases(uncached, CASES)))
    assert engine.stats().held_pages == 0
