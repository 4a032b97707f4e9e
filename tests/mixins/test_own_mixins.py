"""Mixins from outside the package."""

import math
import runpy
from collections import Counter
from pathlib import Path

import pytest

from tests.support import SDAR, assert_conforms, drain, edited_copy, load_cases, run_cases, tiny_llm, token_ids
from unmask import SamplingParams
from unmask.mixins import APDCommitMixin, SamplerMixin

ROOT = Path(__file__).parents[2]
CASES = load_cases("sdar")
PROMPT = list(range(40, 48))


def test_the_documented_mixin_changes_only_the_requests_that_ask():
    example = ROOT / "examples" / "cap_per_step.py"
    assert example.read_text() in (ROOT / "docs" / "mixins.md").read_text()
    llm = tiny_llm(sampler_mixins=[runpy.run_path(example)["CapPerStep"]])
    common = {"temperature": 0, "block_size": 8, "max_tokens": 16, "commit": "static"}
    capped, free, two_a_step = llm.generate(
        [PROMPT] * 3,
        [
            SamplingParams(**common, steps=1, extra_args={"cap": 2}),
            SamplingParams(**common, steps=1),
            SamplingParams(**common, steps=4),
        ],
    )
    assert capped.outputs == two_a_step.outputs
    assert Counter(free.outputs[0].commit_steps) == {0: 8, 1: 8}
    assert_conforms(CASES, run_cases(llm, CASES))


def test_the_built_in_mixins_may_be_listed_too():
    assert_conforms(CASES, run_cases(tiny_llm(sampler_mixins=[SamplerMixin, APDCommitMixin]), CASES))


def test_the_maps_hold_what_reaches_each_request():
    log = []

    class Recorder(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            for block, writes in output.edit_writes_map["mine"].items():
                log.append((block, dict(output.accepted_map["mine"][block]), dict(writes)))

    engine = tiny_llm(sampler_mixins=[Recorder]).engine
    params = SamplingParams(
        temperature=0, block_size=8, max_tokens=16, commit="apd", edit_threshold=0.2, ignore_eos=True
    )
    engine.add(engine.input_processor.prepare(PROMPT, params, "mine"))
    answer = drain(engine)["mine"].outputs[0]
    replayed = {}
    for block, accepted, writes in log:
        assert {position // 8 - 1 for position in writes} <= {block}
        assert accepted == {position: token for position, token in writes.items() if position not in replayed}
        replayed |= writes
    assert any(accepted != writes for _, accepted, writes in log)
    assert [replayed[position] for position in range(8, 24)] == answer.token_ids


def test_a_mixin_can_write_through_the_maps():
    class Counting:  # the base class is optional
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            for block in batch.blocks:
                accepted = output.accepted_map[block.request.id][block.index]
                accepted.clear()
                accepted[block.candidates[-1]] = block.candidates[-1]

    answer = (
        tiny_llm(sampler_mixins=[Counting])
        .generate(PROMPT, SamplingParams(max_tokens=8, temperature=0, logprobs=0))[0]
        .outputs[0]
    )
    assert answer.token_ids == list(range(8, 16))
    assert answer.commit_steps == [3, 2, 1, 0, 7, 6, 5, 4]
    assert math.isnan(answer.logprobs[0][8].logprob)  # never another token's


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raises", "ZeroDivisionError"), ("bad token", "outside the vocabulary"), ("stalls", "write nothing")],
)
@pytest.mark.parametrize("overlap", [False, True])
def test_a_faulty_mixin_ends_only_the_request_that_it_fails_on(fault, cause, overlap):
    class Faulty(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            asked = batch.per_request(lambda params: bool(params.extra_args))
            if fault == "raises" and asked.any():
                output.accepted[:] = True
                raise ZeroDivisionError
            if fault == "bad token":
                output.tokens[asked] = 320
            if fault == "stalls":
                output.accepted[asked] = False

    llm = tiny_llm(sampler_mixins=[Faulty])
    llm.engine.overlap = overlap
    params = [SamplingParams(**case["params"]) for case in CASES[:3]]
    params[1] = SamplingParams(extra_args={"on": True})
    first, failed, last = llm.generate([case["prompt_token_ids"] for case in CASES[:3]], params)
    assert_conforms([CASES[0], CASES[2]], [first, last])
    assert token_ids([failed]) == [[[]]] and failed.outputs[0].finish_reason == "error"
    assert cause in failed.outputs[0].error


@pytest.mark.parametrize("settings", [{"edit_threshold": 0.5}, {"commit": "refine"}], ids=str)
def test_edits_do_not_keep_alive_a_block_whose_mask_is_withheld(settings):
    class Restless(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[:] = 50 + batch.blocks[0].request.forwards % 2
            output.accepted[:] = batch.masked & (batch.positions != 7)
            output.edited[:] = ~batch.masked

    params = SamplingParams(block_size=4, max_tokens=4, **settings)
    answer = tiny_llm(sampler_mixins=[Restless]).generate([[1, 2, 3, 4]], params)[0].outputs[0]
    assert answer.finish_reason == "error" and "write nothing new" in answer.error


def test_a_token_whose_row_never_runs_again_cannot_be_withheld(tmp_path):
    class Withholds(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.accepted[:] = False

    folder = edited_copy(SDAR, tmp_path / "model", {"model_type": "qwen3", "architectures": None})
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    plain, withheld = (tiny_llm(folder, sampler_mixins=m).generate([PROMPT, [1]], params) for m in ([], [Withholds]))
    assert [output.outputs for output in withheld] == [output.outputs for output in plain]
