"""Requests join and leave the running batch at any step."""

import asyncio
from contextlib import aclosing

import pytest

from tests.server.mixins import GATES, Gate, Puppet, until
from tests.support import SDAR, tiny_llm
from unmask import ModelError, ParameterError, SamplingParams
from unmask.entrypoints.async_llm import AsyncLLM
from unmask.errors import EngineDeadError

HELD = SamplingParams(max_tokens=200, ignore_eos=True, commit="static", steps=1, extra_args={"gate": "async"})


@pytest.fixture
def gate():
    GATES["async"] = Gate()
    return GATES["async"]


@pytest.fixture
def llm(gate):
    with AsyncLLM(SDAR, device="cpu", backend="cpu", max_model_len=256, num_pages=64, sampler_mixins=[Puppet]) as llm:
        yield llm
        gate.allow()


async def last(outputs):
    return [output async for output in outputs][-1]


def submit(llm, request_id=None, params=HELD, report="text"):
    return llm.submit([llm.engine.input_processor.prepare([1, 2, 3, 4], params, request_id, report)])


def test_staggered_requests_give_the_offline_answers(llm):
    each = [SamplingParams(seed=seed, max_tokens=10 + 3 * seed, n=1 + seed % 2) for seed in range(12)]

    async def chain(number):
        """Each request starts once the one before has written something."""
        outputs = llm.generate("hello", each[number])
        first = await anext(outputs)
        later = await chain(number + 1) if number + 1 < len(each) else []
        return [first if first.finished else await last(outputs), *later]

    expected = tiny_llm(num_pages=64).generate(["hello"] * len(each), each)
    assert [output.outputs for output in asyncio.run(chain(0))] == [output.outputs for output in expected]


def test_a_request_joins_at_the_next_step(llm, gate):
    async def main():
        with submit(llm):
            until(lambda: gate.arrivals)
            with submit(llm, params=SamplingParams(max_tokens=4, commit="static", steps=1)) as outputs:
                gate.allow(2)
                assert (await anext(outputs))[1].finished
                assert (llm.stats().forwards, llm.stats().running) == (2, 1)

    asyncio.run(main())


@pytest.mark.parametrize("way", ["cancel", "close", "abort"])
def test_leaving_frees_the_pages_before_the_next_step(llm, gate, way):
    async def main():
        async with aclosing(llm.generate([1, 2, 3, 4], HELD, "mine")) as outputs:
            gate.allow(1)
            await anext(outputs)
            until(lambda: gate.arrivals == 2)
            assert llm.stats().held_pages
            if way == "cancel":
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(outputs), 0.01)
            elif way == "abort":
                llm.abort("mine")
                gate.allow()
                assert (await last(outputs)).outputs[0].finish_reason == "abort"

    asyncio.run(main())
    gate.allow()
    until(lambda: not llm.stats().held_pages)
    assert llm.stats().forwards == 2


@pytest.mark.parametrize(("report", "count"), [("text", 1), ("drafts", 50)])
def test_a_slow_reader_skips_text_outputs_but_no_drafts(llm, gate, report, count):
    async def main():
        gate.allow()
        with submit(llm, report=report) as outputs:
            until(lambda: llm.stats().generated_tokens == 200)
            llm.close()  # all has been handed to this loop, which has read nothing yet
            return [output async for _, output in outputs]

    outputs = asyncio.run(main())
    assert len(outputs) == count and len(outputs[-1].outputs[0].token_ids) == 200


def test_a_refused_request_leaves_the_others_alone(llm, gate):
    async def main():
        with submit(llm, "same") as first:
            with pytest.raises(ParameterError, match="empty"):
                await anext(llm.generate(""))
            with submit(llm, "same") as second, pytest.raises(ParameterError, match="already in progress"):
                gate.allow(1)
                await anext(second)
            gate.allow()
            return (await last(first))[1].outputs[0]

    assert asyncio.run(main()).finish_reason == "length"


def test_a_request_whose_loop_has_closed_is_aborted(llm, gate):
    async def main():
        submit(llm)
        until(lambda: gate.arrivals)

    asyncio.run(main())
    gate.allow()
    assert asyncio.run(last(llm.generate("hello", SamplingParams(max_tokens=1)))).finished
    assert (gate.arrivals, llm.stats().held_pages) == (1, 0)


def test_a_failure_reaches_running_queued_and_later_requests(llm, gate):
    async def main():
        running = submit(llm)
        until(lambda: gate.arrivals)
        queued = submit(llm)
        llm.engine.runner.forward = None
        gate.allow()
        for outputs in (running, queued, llm.generate("hello")):
            with pytest.raises(EngineDeadError, match="TypeError"):
                await last(outputs)

    asyncio.run(main())


def test_closing_ends_unfinished_requests(llm, gate):
    async def main():
        outputs = submit(llm)
        closing = asyncio.create_task(asyncio.to_thread(llm.close))
        while not closing.done():
            gate.allow(1)
            await asyncio.wait([closing], timeout=0.2)
        with pytest.raises(EngineDeadError, match="closed"):
            await last(outputs)

    asyncio.run(main())


def test_a_model_that_cannot_load_raises_in_the_constructor(tmp_path):
    with pytest.raises(ModelError):
        AsyncLLM(tmp_path)


def test_an_abort_is_not_lost_while_its_request_is_being_prepared(llm, gate):
    async def main():
        task = asyncio.create_task(last(llm.generate("hello", HELD, "early")))
        await asyncio.sleep(0)
        llm.abort("early")
        await asyncio.to_thread(until, lambda: not llm._starting)
        gate.allow()
        return await task

    assert asyncio.run(main()).outputs[0].finish_reason == "abort"


def test_an_unknown_report_is_refused(llm):
    with pytest.raises(ParameterError, match="report must be one of"):
        asyncio.run(last(llm.generate("hello", report="draft")))
