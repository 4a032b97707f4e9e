"""Generating never waits for a walk of the whole heap, leaks nothing, and leaves the collector as it found it."""

import asyncio
import gc
import subprocess
import sys
import weakref

import pytest

from tests.support import DATA, SDAR, drain, tiny_llm
from unmask import AsyncLLM, SamplingParams, heap
from unmask.heap import frozen_heap
from unmask.mixins import SamplerMixin


@pytest.fixture
def small_heap():
    """Hides the old objects, so that a little garbage is enough to make a full collection due."""
    gc.freeze()
    gc.collect()
    yield
    gc.unfreeze()


def test_llm_postpones_full_collections_until_its_call_ends(small_heap):
    kept, counts = [], []

    class Hoards(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            kept.extend([] for _ in range(100_000))
            counts.append(gc.get_stats()[2]["collections"])

    llm, thresholds = tiny_llm(sampler_mixins=[Hoards]), gc.get_threshold()
    llm.generate([1, 2], SamplingParams(max_tokens=4, block_size=1, ignore_eos=True))
    assert len(counts) == 4 and len(set(counts)) == 1 and gc.get_threshold() == thresholds
    kept.extend([] for _ in range(10_000))
    assert gc.get_stats()[2]["collections"] > counts[0]


def run_async(mixin, tokens):
    async def generate(llm):
        params = SamplingParams(max_tokens=tokens, block_size=1, ignore_eos=True)
        return [output async for output in llm.generate([1, 2], params, report="final")]

    with AsyncLLM(SDAR, device="cpu", max_model_len=64, sampler_mixins=[mixin]) as llm:
        asyncio.run(generate(llm))


def test_async_llm_postpones_full_collections_while_it_has_requests(small_heap):
    kept, counts, thresholds = [], [], gc.get_threshold()

    class Hoards(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            kept.extend([] for _ in range(100_000))
            counts.append(gc.get_stats()[2]["collections"])

    run_async(Hoards, 4)
    assert len(counts) == 4 and len(set(counts)) == 1 and gc.get_threshold() == thresholds


def test_an_engine_that_is_never_idle_frees_its_garbage_once_that_has_grown(small_heap, monkeypatch):
    monkeypatch.setattr(heap, "LOOK_SECONDS", 0)
    monkeypatch.setattr(heap, "GROWTH_BYTES", 100 * 2**20)
    alive, most = weakref.WeakSet(), []

    class Litters(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            alive.add(cycle := Litters())
            cycle.itself, cycle.ballast = cycle, b"x" * 40 * 2**20
            gc.collect(1)  # This makes it old, so only a full collection frees it.
            most.append(len(alive))

    run_async(Litters, 12)
    assert len(most) == 12 and 2 <= max(most) <= 4


def test_the_garbage_of_a_loop_over_a_stream_is_freed_once_it_has_grown(small_heap, monkeypatch):
    monkeypatch.setattr(heap, "LOOK_SECONDS", 0)
    monkeypatch.setattr(heap, "GROWTH_BYTES", 100 * 2**20)
    alive, most = weakref.WeakSet(), []
    for _ in tiny_llm().stream([[1, 2]], SamplingParams(max_tokens=12, block_size=1, ignore_eos=True)):
        alive.add(cycle := SamplerMixin())
        cycle.itself, cycle.ballast = cycle, b"x" * 40 * 2**20
        gc.collect(1)
        most.append(len(alive))
    assert len(most) == 12 and max(most) <= 5


def test_a_threshold_that_the_program_sets_meanwhile_is_kept():
    thresholds = gc.get_threshold()
    with heap.full_collections_postponed():
        gc.set_threshold(12_345)
    after = gc.get_threshold()
    gc.set_threshold(*thresholds)
    assert after == (12_345, *thresholds[1:])


def test_streams_of_two_llms_may_end_in_any_order():
    thresholds, params = gc.get_threshold(), SamplingParams(max_tokens=16, ignore_eos=True)
    streams = [tiny_llm().stream([[1, 2]], params) for _ in range(2)]
    for stream in streams:
        next(stream)
    for stream in streams:
        assert gc.get_threshold() != thresholds
        stream.close()
    assert gc.get_threshold() == thresholds


@pytest.mark.slow
def test_async_llm_hides_the_heap_only_when_asked_and_until_it_is_closed():
    """In a process of its own, since other tests' engines may still be open and keep this one's heap frozen."""
    program = f"""
import asyncio, gc, weakref
from unmask import AsyncLLM

class Cycle:
    def __init__(self):
        self.itself = self

model = Cycle()
with AsyncLLM({str(SDAR)!r}, device="cpu", max_model_len=64) as llm:
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    llm.freeze_heap()
    asyncio.run(llm.reset_prefix_cache())  # This waits for the engine's thread.
    assert gc.get_freeze_count() > 10 * len(gc.get_objects())
    garbage = weakref.ref(Cycle())
    gc.collect()
    assert garbage() is None
assert gc.get_freeze_count() == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_heap_that_the_program_froze_stays_frozen(small_heap):
    with frozen_heap():
        pass
    assert gc.get_freeze_count() > 100_000


@pytest.mark.parametrize(("family", "settings"), [("sdar", {"n": 2}), ("llada", {"cfg_scale": 1.0})])
def test_a_finished_request_is_freed_without_the_collector(family, settings):
    llm = tiny_llm(DATA / family)
    parent = llm.engine.input_processor.prepare([1, 2], SamplingParams(max_tokens=8, **settings))
    tokens = [child.decoder.tokens for child in parent.answers]
    gc.disable()
    try:
        llm.engine.add(parent)
        drain(llm.engine)
        del parent
        assert [sys.getrefcount(tokens[index]) for index in range(len(tokens))] == [2] * len(tokens)
    finally:
        gc.enable()
