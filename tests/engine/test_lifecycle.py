"""Preemption, aborts and faults touch only the request that they happen to."""

import pytest
import torch

from tests.support import SDAR, drain, edited_copy, tiny_llm, token_ids
from unmask import ContextLengthError, SamplingParams

SEEDED = SamplingParams(seed=3, max_tokens=14, ignore_eos=True, logprobs=1)
PROMPT = list(range(20, 33))


@pytest.fixture(scope="module")
def undisturbed():
    return tiny_llm().generate(PROMPT, SEEDED)[0]


@pytest.mark.slow
def test_preemption_at_any_step_changes_nothing(undisturbed):
    """An older request grows into the last free page, so the newer one gives way and later hits its own pages."""
    for moment in range(1, undisturbed.metrics.forwards):
        engine = tiny_llm(page_size=1, num_pages=256).engine  # so the older one asks for a page at every step
        engine.add(
            engine.input_processor.prepare([7], SamplingParams(max_tokens=60, block_size=1, ignore_eos=True), "old")
        )
        engine.add(engine.input_processor.prepare(PROMPT, SEEDED, "new"))
        for _ in range(moment):
            engine.step()
        grow, refusals = engine.pool.grow, [False]
        engine.pool.grow = lambda request, grow=grow, refusals=refusals: refusals.pop() if refusals else grow(request)
        output = drain(engine)["new"]
        assert output.metrics.preemptions == 1
        assert output.outputs == undisturbed.outputs


def test_a_pool_for_one_and_a_half_requests_serves_eight():
    prompts, params = [[i] * 8 for i in range(8)], SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    outputs = tiny_llm(page_size=4, num_pages=12).generate(prompts, params)
    assert token_ids(outputs) == token_ids(tiny_llm().generate(prompts, params))


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_is_not():
    llm = tiny_llm(page_size=4, num_pages=8)
    with pytest.raises(ContextLengthError, match="KV pool holds 32"):
        llm.generate([1] * 8, SamplingParams(max_tokens=25))
    assert len(llm.generate([1] * 8, SamplingParams(max_tokens=24, ignore_eos=True))[0].outputs[0].token_ids) == 24


def test_an_abort_in_any_phase_frees_its_pages(undisturbed):
    phases = set()
    for moment in range(22):
        engine = tiny_llm(page_size=4, num_pages=13, max_num_batched_tokens=12).engine
        engine.add(engine.input_processor.prepare(PROMPT, SEEDED, "kept"))
        victim = engine.input_processor.prepare(
            list(range(26)), SamplingParams(n=2, seed=0, max_tokens=20, ignore_eos=True), "x"
        )
        engine.add(victim)
        outputs = {output.request_id: output for _ in range(moment) for output in engine.step()}
        request = victim.answers[0].request
        phases.add((bool(request.pages), request.has_run_window, request.preemptions > 0))
        aborted = engine.abort("x")
        assert aborted.finished and [answer.finish_reason for answer in aborted.outputs] == ["abort"] * 2
        assert engine.abort("x") is None
        outputs |= drain(engine)
        assert list(outputs) == ["kept"] and outputs["kept"].outputs == undisturbed.outputs
        assert engine.pool.available == 13
    waiting, prefilling, denoising, preempted = (0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 0, 1)
    assert phases >= {waiting, prefilling, denoising, preempted}


def test_leaving_a_stream_early_aborts_its_requests(undisturbed):
    llm = tiny_llm()
    steps = llm.stream([PROMPT, PROMPT], SEEDED)
    next(steps)
    steps.close()
    assert not llm.engine.has_work and llm.engine.stats().held_pages == 0
    assert llm.generate(PROMPT, SEEDED)[0].outputs == undisturbed.outputs


def test_an_id_cannot_be_in_progress_twice():
    engine = tiny_llm().engine
    engine.add(engine.input_processor.prepare(PROMPT, SEEDED, "same"))
    with pytest.raises(ValueError, match="'same' is already in progress"):
        engine.add(engine.input_processor.prepare([1], SEEDED, "same"))
    assert drain(engine)["same"].prompt_token_ids == PROMPT


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_end_their_request_alone(tmp_path, monkeypatch, undisturbed, backend, value):
    assert 313 not in undisturbed.outputs[0].token_ids
    monkeypatch.setattr("unmask.models.loading.damage.WeightsFile._fault", lambda *_: None)  # as if it had overflowed
    folder = edited_copy(SDAR, tmp_path / "m", tensors=lambda t: t["model.embed_tokens.weight"][313].fill_(value))
    llm = tiny_llm(folder, backend=backend, num_pages=8)
    for _ in range(2):  # the second time, on the pages that the first left full of NaN
        broken, other = llm.generate(
            [[1, 313, 2], PROMPT], [SamplingParams(max_tokens=9, top_p=0.5, logprobs=3), SEEDED]
        )
        assert (broken.outputs[0].finish_reason, broken.outputs[0].token_ids) == ("error", [])
        assert "not finite" in broken.outputs[0].error
        assert other.outputs[0].token_ids == undisturbed.outputs[0].token_ids


ODD = [
    {"max_tokens": 1},
    {"max_tokens": 10**12},
    {"temperature": 1e-30},
    {"temperature": 1e30},
    {"top_p": 1e-30},
    {"top_k": 1},
    {"top_k": 2**31},
    {"top_k": -1},
    {"repetition_penalty": 1e-3},
    {"repetition_penalty": 1e3},
    {"seed": -(2**63)},
    {"seed": 2**64 - 1},
    {"n": 40},
    {"stop": ["\ufffd", "e" * 999]},
    {"stop_token_ids": list(range(320))},
    {"skip_special_tokens": False},
    {"logprobs": 0},
    {"logprobs": 64},
    {"cache_salt": "\ud800"},
    {"block_size": 1},
    {"block_size": 2**20},
    {"sub_block_size": 10**30},
    {"sub_block_size": 3},
    {"steps": 1},
    {"steps": 2**16},
    {"threshold": 0},
    {"threshold": 1},
    {"min_tokens_per_step": 10**30},
    {"rank_by": "entropy"},
    {"rank_by": "margin"},
    {"edit_threshold": 0},
    {"max_open_blocks": 1024},
    {"commit": "apd", "apd_aggressiveness": 1},
    {"commit": "ancestral"},
    {"commit": "left_to_right"},
    {"commit": "entropy_bound", "entropy_bound": 1e37},
    {"commit": "refine"},
]


def test_each_odd_setting_runs_beside_a_request_that_must_finish(undisturbed):
    params = [SEEDED] + [SamplingParams(**{"max_tokens": 9, "seed": 0} | odd) for odd in ODD]
    first, *others = tiny_llm(max_model_len=64).generate([PROMPT] * len(params), params)
    assert first.outputs == undisturbed.outputs
    assert {answer.finish_reason for output in others for answer in output.outputs} == {"stop", "length"}


def test_closing_an_engine_aborts_its_requests():
    with tiny_llm() as llm:
        stream = llm.stream([PROMPT], SEEDED)
        next(stream)
    assert not llm.engine.has_work and llm.engine.stats().held_pages == 0
