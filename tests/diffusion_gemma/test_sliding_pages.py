"""Sliding-window layers hold only the pages within their window, and no answer changes for it."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from tests.diffusion_gemma import oracle, tiny
from tests.support import drain, tiny_llm, token_ids
from unmask import EngineConfig, SamplingParams
from unmask.decoders.plan import Plan
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.kernels.reference import ReferenceKernels
from unmask.models.loading.build import load_model
from unmask.models.loading.folder import ModelFolder
from unmask.scheduler.layout import Layout, Span
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.request import Request
from unmask.scheduler.scheduler import Scheduler
from unmask.server.metrics import Metrics

PARAMS = SamplingParams(max_tokens=3 * tiny.CANVAS, seed=3, ignore_eos=True)
STEM = random.Random(0).choices(range(20, tiny.VOCABULARY), k=150)
PROMPTS = [STEM, STEM[:70] + [21] * 9, STEM[:33], [*STEM, 25, 26], STEM[:149]]


def spoil_free_pages(engine):
    for cache, window in zip(engine.runner.caches, engine.model.kv_windows, strict=True):
        free = (engine.pool.sliding if window else engine.pool).free
        cache.keys[free] = cache.values[free] = torch.nan


@pytest.fixture(scope="module")
def expected(gemma):
    """transformers' answers."""
    model = oracle.load(gemma)
    return [[oracle.generate(model, prompt, PARAMS.seed, max_new_tokens=PARAMS.max_tokens)[0]] for prompt in PROMPTS]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("caching", [True, False])
def test_prompts_far_longer_than_the_sliding_pool_match_transformers(gemma, expected, backend, caching):
    options = {"page_size": 4, "num_pages": 56, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    engine = tiny_llm(gemma, backend=backend, enable_prefix_caching=caching, **options).engine
    assert engine.pool.sliding.num_pages * 4 < 100
    parents = [engine.input_processor.prepare(prompt, PARAMS) for prompt in PROMPTS * 2]
    for parent in parents:
        engine.add(parent)
    finished = drain(engine, lambda: spoil_free_pages(engine))
    assert token_ids(finished[parent.id] for parent in parents) == expected * 2
    assert engine.stats().preemptions and engine.pool.usage == 0
    assert (engine.stats().cached_prompt_tokens > 100) == caching


def test_the_servers_kv_usage_is_that_of_the_sliding_pool_when_it_is_fuller(gemma):
    engine = tiny_llm(gemma, page_size=4, num_pages=200, max_num_seqs=1, max_num_batched_tokens=24).engine
    engine.add(engine.input_processor.prepare(STEM[:20], PARAMS))
    engine.step()
    metrics = Metrics("tiny")
    metrics.watch(SimpleNamespace(engine=engine, stats=engine.stats))
    (usage,) = (family for family in metrics.families(http=False) if family.name == "vllm:kv_cache_usage_perc")
    full, sliding = (sum(map(bool, pool.holders)) / pool.num_pages for pool in (engine.pool, engine.pool.sliding))
    assert usage.samples[0].value == pytest.approx(sliding) and sliding > full


def test_a_prefix_is_a_hit_long_after_it_left_the_window_while_memory_lasts(gemma, expected):
    llm = tiny_llm(gemma, page_size=4)
    llm.generate([PROMPTS[0]], PARAMS)
    outputs = llm.generate(PROMPTS[1:3], PARAMS)
    assert [output.num_cached_tokens for output in outputs] == [68, 32]
    assert token_ids(outputs) == expected[1:3]


@pytest.fixture(scope="module")
def budget():
    """Of the published model, on a GPU."""
    kernels = ReferenceKernels(torch.device("meta"), torch.bfloat16)
    model = load_model(ModelFolder.find(str(tiny.PUBLISHED)), kernels, EngineConfig(load_format="dummy"))
    return KVBudget(model, EngineConfig(), "cuda")


def test_at_32000_tokens_the_published_model_holds_under_a_fifth_of_its_whole_kv(budget):
    plan = Plan([0] * 32_000, Layout(spans=(Span(31_744, 32_000, 31_744),)), window_start=31_744, shareable=31_744)
    text = json.loads((tiny.PUBLISHED / "config.json").read_text())["text_config"]
    sizes = budget.filling(40 * 10**9)
    pool = PageManager(sizes.full, 16, True, text["sliding_window"], sizes.sliding)
    scheduler = Scheduler(pool, 1, budget.max_rows)
    scheduler.add(request := Request("long", plan))
    while not request.has_run_window:
        scheduler.complete(*scheduler.schedule())
    held = budget.nbytes(PoolSizes(*(each.num_pages - each.available for each in (pool, pool.sliding))))
    assert budget.nbytes(PoolSizes(2000, 2000)) == 32_000 * 220 * 1024
    assert held == (32_000 * 20 + 1280 * 200) * 1024 < 32_000 * 220 * 1024 / 5


@pytest.mark.parametrize("gigabytes", [0.01, 1, 7, 8, 15, 50, 10_000])
def test_the_pools_fill_their_memory_and_any_request_that_the_full_one_holds_can_run(budget, gigabytes):
    memory = int(gigabytes * 1e9)
    sizes = budget.filling(memory)
    assert memory - budget.nbytes(PoolSizes(1, 1)) < budget.nbytes(sizes) <= memory
    assert sizes.full >= sizes.sliding >= min(sizes.full, 2 * 16384 // 16 + 1)
    assert gigabytes != 50 or sizes.full > 5 * memory // budget.nbytes(PoolSizes(1, 1))
