"""Pages are shared only when their KV is the same, and a shared page is never written."""

import random

import pytest
import torch

from tests.support import drain, tiny_llm, token_ids
from unmask import SamplingParams

B, P = 4, 8


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "block_size": B, "max_tokens": 12, "ignore_eos": True} | settings)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(300), k=length)


@pytest.fixture(scope="module")
def uncached():
    return tiny_llm(enable_prefix_caching=False)


def test_a_block_that_is_being_denoised_is_not_indexed(uncached):
    engine = tiny_llm(page_size=2).engine
    first, second = (engine.input_processor.prepare(prompt(10), greedy(commit="static")) for _ in range(2))
    engine.add(first)
    engine.step()
    assert len(engine.pool.index) == 4  # the two whole blocks, and not the page of the prompt's tail
    engine.add(second)
    outputs = drain(engine)
    assert outputs[second.id].num_cached_tokens == 8
    assert token_ids(outputs.values()) == token_ids(uncached.generate([prompt(10)] * 2, greedy(commit="static")))


@pytest.mark.parametrize("block_size", [1, B, P, 3 * B])
def test_a_hit_leaves_the_rows_that_the_next_step_needs(uncached, block_size):
    llm, params = tiny_llm(page_size=P), greedy(block_size=block_size)
    llm.generate(prompt(5 * P), params)
    prompts = [prompt(5 * P)[: 3 * P + extra] for extra in (-1, 0, 1, 0)]
    outputs = llm.generate(prompts, params)
    assert token_ids(outputs) == token_ids(uncached.generate(prompts, params))
    assert [o.num_cached_tokens for o in outputs[1:]] == [3 * P] * 3


def test_prompts_that_differ_in_a_blocks_last_token_share_none_of_it(uncached):
    llm, params = tiny_llm(page_size=4), greedy(block_size=16)
    original = prompt(40)
    changed = [*original[:31], original[31] + 1, *original[32:]]
    llm.generate(original, params)
    outputs = llm.generate(changed, params)
    assert outputs[0].num_cached_tokens == 16
    assert token_ids(outputs) == token_ids(uncached.generate(changed, params))


@pytest.mark.parametrize("other", [{"block_size": 2 * B}, {"cache_salt": "tenant"}])
def test_another_block_size_or_salt_shares_nothing(other):
    llm = tiny_llm(page_size=P)
    hits = [llm.generate(prompt(33), p)[0].num_cached_tokens for p in (greedy(), greedy(**other), greedy(**other))]
    assert hits == [0, 0, 32]


def test_generated_blocks_are_shared_with_the_next_turn(uncached):
    llm = tiny_llm(page_size=4)
    (first,) = llm.generate(prompt(8), greedy())
    longer = first.prompt_token_ids + first.outputs[0].token_ids + [1, 2]
    outputs = llm.generate(longer, greedy())
    assert outputs[0].num_cached_tokens == 16  # the last block was never stored
    assert token_ids(outputs) == token_ids(uncached.generate(longer, greedy()))


@pytest.mark.parametrize("rows", [24, 4096])
def test_a_prefix_is_computed_once_when_its_prompts_arrive_together(uncached, rows):
    llm = tiny_llm(page_size=P, max_num_batched_tokens=rows)
    prompts = [prompt(8 * P) + prompt(5, seed) for seed in range(1, 7)]
    outputs = llm.generate(prompts, greedy())
    assert [output.num_cached_tokens for output in outputs] == [0] + [8 * P] * 5
    assert token_ids(outputs) == token_ids(uncached.generate(prompts, greedy()))


def test_drafts_never_overwrite_shared_pages():
    engine = tiny_llm(page_size=3, num_pages=200).engine
    snapshots = {}
    arrivals = [prompt(30)[:length] for length in (30, 24, 25, 27, 12, 30, 29)]

    def check():
        for page in engine.pool.key_of:
            now = torch.cat([t[page].flatten() for cache in engine.runner.caches for t in (cache.keys, cache.values)])
            assert torch.equal(snapshots.setdefault(page, now), now)
        if arrivals:
            engine.add(engine.input_processor.prepare(arrivals.pop(0), greedy(commit="static")))

    check()
    outputs = drain(engine, check)
    assert sum(output.num_cached_tokens > 0 for output in outputs.values()) == 6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rows", [B, 2 * B + 1, 4096])
def test_stale_slots_do_not_leak_into_attention(uncached, backend, rows):
    engine = tiny_llm(backend=backend, page_size=P, num_pages=24, max_num_batched_tokens=rows).engine

    def poison():
        for cache in engine.runner.caches:
            cache.keys[engine.pool.free] = cache.values[engine.pool.free] = torch.nan

    prompts = [prompt(length, length) for length in (1, B - 1, B, B + 1, 3 * B + 5)]
    parents = [engine.input_processor.prepare(own, greedy()) for own in prompts]
    for parent in parents:
        engine.add(parent)
    poison()
    outputs = drain(engine, poison)
    assert token_ids(outputs[g.id] for g in parents) == token_ids(uncached.generate(prompts, greedy()))
