"""A mixin keeps state for an answer, and is told once when it ends."""

import asyncio
import runpy
from pathlib import Path

import pytest

from tests.support import SDAR, drain, tiny_llm
from unmask import AsyncLLM, SamplingParams
from unmask.errors import EngineDeadError
from unmask.mixins import SamplerMixin

ROOT = Path(__file__).parents[2]
PROMPT = list(range(40, 48))
PLAIN = {"max_tokens": 16, "block_size": 4, "commit": "static", "steps": 2, "temperature": 0, "ignore_eos": True}


def recorder():
    ended = []

    class Recorder(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            for block in batch.blocks:
                block.request.state.setdefault(Recorder, set()).add(block.request.forwards)
                if block.request.params.extra_args:
                    raise ZeroDivisionError

        def on_finish(self, request, finish_reason):
            super().on_finish(request, finish_reason)
            ended.append((request.id, finish_reason, len(request.state.get(Recorder, ()))))

    return Recorder, ended


@pytest.mark.parametrize("overlap", [False, True])
def test_every_way_of_ending_is_told_once_with_the_state_that_was_kept(overlap):
    mixin, ended = recorder()
    free = tiny_llm().generate(PROMPT, SamplingParams(**PLAIN))[0].outputs[0]
    engine = tiny_llm(sampler_mixins=[mixin], page_size=4, num_pages=7).engine
    engine.overlap = overlap
    ways = {
        "length": {"n": 2},
        "token": {"stop_token_ids": [free.token_ids[5]]},
        "string": {"stop": [free.text[3:6]]},
        "fault": {"extra_args": {"on": True}},
        "aborted": {},
        "unstarted": {},
    }
    for name, settings in ways.items():
        engine.add(engine.input_processor.prepare(PROMPT, SamplingParams(**PLAIN | settings), name))
    outputs = {"unstarted": engine.abort("unstarted")}
    outputs |= {output.request_id: output for output in engine.step()}
    outputs |= {"aborted": engine.abort("aborted")} | drain(engine)
    reasons = {"length": "length", "length/1": "length", "token": "stop", "string": "stop", "fault": "error"}
    reasons |= {"aborted": "abort", "unstarted": "abort"}
    assert sorted((name, reason) for name, reason, _ in ended) == sorted(reasons.items())
    steps = {name: count for name, _, count in ended}
    assert steps["length/1"] == 8 and engine.stats().preemptions
    assert all(steps[name] == outputs[name].outputs[0].forwards for name in ways if name != "fault")


@pytest.mark.filterwarnings("error")
def test_a_failure_of_the_engine_is_told_too():
    mixin, ended = recorder()

    async def generate(llm):
        return [output async for output in llm.generate(PROMPT, SamplingParams(**PLAIN), "mine")]

    with AsyncLLM(SDAR, device="cpu", max_model_len=64, sampler_mixins=[mixin]) as llm:
        llm.engine.runner.forward = None
        with pytest.raises(EngineDeadError):
            asyncio.run(generate(llm))
    assert ended == [("mine", "error", 0)]


def test_an_error_at_the_end_changes_no_output(caplog):
    class Fails(SamplerMixin):
        def on_finish(self, request, finish_reason):
            raise KeyError("the cause")

    params = SamplingParams(**PLAIN)
    plain, failing = (tiny_llm(sampler_mixins=own).generate(PROMPT, params)[0].outputs for own in ([], [Fails]))
    assert failing == plain and "the cause" in caplog.text


def test_the_documented_mixin_counts_the_steps_with_edits(capsys):
    example = ROOT / "examples" / "count_edits.py"
    assert example.read_text() in (ROOT / "docs" / "mixins.md").read_text()
    llm = tiny_llm(sampler_mixins=[runpy.run_path(example)["CountEdits"]])
    llm.generate([PROMPT] * 2, [SamplingParams(**PLAIN), SamplingParams(**PLAIN, edit_threshold=0.0)])
    without, with_edits = (line.split()[1:] for line in capsys.readouterr().out.splitlines())
    assert without == ["length", "0"] and int(with_edits[1]) > 0
