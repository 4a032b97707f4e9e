"""The code that a GPU runs: static buffers, the warm-up, half precision, and a step with no host sync."""

import random
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.diffusion_gemma import tiny
from tests.support import SDAR, assert_conforms, drain, load_cases, run_cases, tiny_llm, token_ids
from unmask import LLM, EngineConfig, ModelError, SamplingParams
from unmask.cli.bench.offline import dummy_engine
from unmask.cli.bench.shapes import SHAPES
from unmask.engine.worker import graphs
from unmask.engine.worker.warm_up import profile_run, warm_up
from unmask.kernels.select import select_kernels
from unmask.sampler.batch import SampleBatch
from unmask.sampler.output import Proposals
from unmask.sampler.processors.base import TableProcessor

CASES = load_cases("sdar")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def warmed(llm):
    """On a GPU the engine has done this already."""
    runner = llm.engine.runner
    if not runner.graphs:
        runner.use_static_buffers()
        warm_up(runner)
    return llm


@pytest.fixture
def on_meta(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(
        "unmask.engine.worker.start.select_kernels", lambda *_: select_kernels("meta", "bfloat16", "triton")
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("page_size", "seqs", "rows"), [(16, 256, 1200), (1, 3, 70)])
def test_padding_to_a_bucket_changes_nothing_and_records_no_new_graph(backend, page_size, seqs, rows):
    llm = warmed(tiny_llm(backend=backend, page_size=page_size, max_num_seqs=seqs, max_num_batched_tokens=rows))
    runner, padded = llm.engine.runner, []
    execute, captures = runner.execute, runner.graphs.captures
    runner.execute = lambda packed: padded.append(packed.rows) or execute(packed)
    assert_conforms(CASES * 2, run_cases(llm, CASES * 2))
    assert len(set(padded)) > 2 and sum(padded) > llm.engine.stats().rows
    assert runner.graphs.captures == captures > 0


@pytest.mark.slow
def test_a_forward_too_large_for_a_graph_runs_eagerly_with_the_same_tokens():
    llm, rng = warmed(tiny_llm(max_num_batched_tokens=2500, max_num_seqs=12)), random.Random(0)
    runner, padded = llm.engine.runner, []
    execute, captures = runner.execute, runner.graphs.captures
    runner.execute = lambda packed: padded.append(packed.rows) or execute(packed)
    prompts = [rng.choices(range(300), k=180) for _ in range(12)]
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    assert token_ids(llm.generate(prompts, params)) == token_ids(tiny_llm().generate(prompts, params))
    assert max(padded) > graphs.GRAPH_ROWS and runner.graphs.captures == captures


def test_the_profile_run_leaves_no_graph_that_holds_the_pool_it_ran_on():
    llm = tiny_llm(max_num_batched_tokens=128)
    runner = llm.engine.runner
    runner.use_static_buffers()
    profile_run(runner)
    before = runner.graphs.captures
    warm_up(runner)
    assert runner.graphs.captures - before == 2 * len(graphs.forward_buckets(128, runner.max_requests))


@pytest.mark.parametrize(("max_rows", "max_requests"), [(16384, 256), (1000, 3), (7, 100), (2050, 1)])
def test_every_forward_has_a_bucket_that_holds_it_with_little_padding(max_rows, max_requests):
    buckets = set(graphs.forward_buckets(max_rows, max_requests))
    for rows in range(1, max_rows + 1):
        padded = graphs.row_bucket(rows, max_rows)
        assert rows <= padded <= max(rows + 15, rows * (1.25 if rows <= 1024 else 1.125))
        for requests in {1, min(rows, max_requests), 1 + rows * 7 % min(rows, max_requests)}:
            room = graphs.request_bucket(requests, padded, max_requests)
            assert room >= requests and ((padded, room) in buckets or padded > graphs.GRAPH_ROWS)


@pytest.mark.slow
def test_a_batch_through_the_triton_kernels_and_graphs_is_the_references(device):
    llm = tiny_llm(backend="triton", device=device.type, dtype="float32")
    llm.engine.runner.min_unread = 1
    llm.engine.runner.use_static_buffers(capture=device.type == "cuda")
    cases = [case for case in CASES if case["name"] in ("one_step", "admit_all")]
    assert_conforms(cases, run_cases(llm, cases))
    base = SamplingParams(max_tokens=4, steps=2, seed=0, temperature=1.5, ignore_eos=True)
    each = [replace(base, top_p=0.8), replace(base, top_k=5, repetition_penalty=1.5), base]
    each[0] = replace(each[0], min_p=0.3, presence_penalty=1, logit_bias={9: 2})
    prompts = [[5] * 8, [6, 7] * 2, [9] * 12]
    assert token_ids(llm.generate(prompts, each)) == token_ids(tiny_llm(backend="reference").generate(prompts, each))


@pytest.mark.slow
def test_a_head_that_writes_no_logits_gives_the_same_greedy_and_drawn_tokens(device, tmp_path):
    from tests.kernels.test_triton_head import Tile, use_product

    def without_logits(*arguments):
        llm = tiny_llm(*arguments, backend="triton", device=device.type, dtype="float32")
        use_product(llm.engine.kernels, Tile(32, 128))
        llm.engine.kernels.sample_logits = None
        return llm

    cases = [case for case in CASES if case["name"] in ("one_step", "admit_all")]
    assert_conforms(cases, run_cases(without_logits(), cases))
    folder, params = tiny.build(tmp_path), SamplingParams(max_tokens=tiny.CANVAS, steps=3, seed=0, ignore_eos=True)
    ours, theirs = without_logits(folder), tiny_llm(folder, backend="reference")
    assert token_ids(ours.generate([[30, 31, 32]], params)) == token_ids(theirs.generate([[30, 31, 32]], params))


def test_a_model_with_logits_of_its_own_is_never_sampled_from_the_bare_product():
    class Scaled(type(tiny_llm().engine.model)):
        def logits(self, hidden, out):
            super().logits(hidden, out)
            out.zero_()[:, 11] = 9

    llm = tiny_llm()
    llm.engine.model.__class__ = Scaled
    assert token_ids(llm.generate([[5] * 4], SamplingParams(max_tokens=4, temperature=0))) == [[[11] * 4]]


@pytest.mark.slow
def test_diffusion_gemma_in_nvfp4_through_the_triton_kernels_and_graphs_is_the_references(device, tmp_path):
    folder, options = tiny.build(tmp_path), {"quantization": "nvfp4", "page_size": 4}
    llm = tiny_llm(folder, backend="triton", device=device.type, dtype="float32", **options)
    llm.engine.runner.min_unread = 1
    llm.engine.runner.use_static_buffers(capture=device.type == "cuda")
    base = SamplingParams(max_tokens=2 * tiny.CANVAS, steps=2, seed=0, ignore_eos=True)
    prompts, each = [list(range(20, 41)), [30, 31, 32]], [base, replace(base, top_p=0.9)]
    expected = tiny_llm(folder, backend="reference", **options).generate(prompts, each)
    assert token_ids(llm.generate(prompts, each)) == token_ids(expected)


@dataclass
class Variants:
    """A launcher that runs nothing, and notes the key under which Triton would look for each compiled kernel."""

    target: object
    keys: set = field(default_factory=set)
    device = torch.device("meta")

    def __call__(self, kernel, grid, *args, **options):
        _, specialization, extra = binder(kernel)(*args, **options)
        self.keys.add((kernel.fn.__name__, str(specialization), str(extra)))


@cache
def binder(kernel):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    jit = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(jit.signature, jit.params, make_backend(GPUTarget("cuda", 90, 32)))


def random_proposals(self):
    stats = np.random.default_rng(0).random(self.packed.shape, np.float32)
    return stats[:, : self.stat_columns], stats[:, self.stat_columns :]


GEMMA = SHAPES["diffusion-gemma-26b"]
TWO_LAYERS = {
    "sdar": SHAPES["sdar-8b"] | {"num_hidden_layers": 2},
    "gemma": GEMMA | {"text_config": GEMMA["text_config"] | {"num_hidden_layers": 2}},
}


@pytest.mark.parametrize("shape", TWO_LAYERS)
def test_after_the_warm_up_a_mixed_workload_compiles_and_captures_nothing(on_meta, monkeypatch, shape):
    """At the real widths, with an H100's tiles, on tensors that hold no values."""
    monkeypatch.setattr(Proposals, "to_host", random_proposals)
    config = EngineConfig(quantization="nvfp4", max_model_len=4096, max_num_batched_tokens=9000, max_num_seqs=20)
    engine = dummy_engine(TWO_LAYERS[shape], config)
    runner, rng = engine.runner, random.Random(0)
    engine.kernels.launch = variants = Variants(engine.kernels.launch.target)
    runner.use_static_buffers()
    profile_run(runner)
    warm_up(runner)
    compiled, captures, variants.keys = variants.keys, runner.graphs.captures, set()
    for _ in range(30):
        own = {"repetition_penalty": rng.choice([1, 1.3])} if shape == "sdar" else {}
        own |= rng.choice([{}, {"min_p": 0.1}, {"logit_bias": {3: 1}, "min_tokens": 1}])
        params = SamplingParams(
            **own,
            max_tokens=rng.randint(1, 20),
            block_size=rng.choice([1, 4, 32, 256]),
            steps=2,
            temperature=rng.choice([0, 0.8]),
            top_p=rng.choice([1, 1, 0.9]),
            logprobs=rng.choice([None, None, 3]),
            n=rng.choice([1, 1, 7]),
            ignore_eos=True,
        )
        prompt = rng.choices(range(1000), k=rng.choice([1, 17, 300, 2500]))
        engine.add(engine.input_processor.prepare(prompt, params))
        for _ in range(rng.choice([0, 1, 4])):
            engine.step()
    drain(engine)
    for rows in range(graphs.GRAPH_ROWS + 1, runner.max_rows, 384):  # these run eagerly, and few were warmed up
        for requests in (1, 5, 20):
            for part in runner.padding_work(*runner.bucket(rows, requests)).values():
                part()
    assert len(variants.keys) > 15 and variants.keys - compiled == set()
    assert runner.graphs.captures == captures


def test_the_profile_run_has_the_largest_step_the_log_probabilities_and_an_image_and_writes_no_kv(tmp_path):
    runner = tiny_llm(tiny.build(tmp_path), max_num_batched_tokens=128, num_pages=64).engine.runner
    for kv in runner.caches:
        kv.keys.fill_(7)
    scored, score = [], runner.kernels.score_tokens
    runner.kernels.score_tokens = lambda logits, *rest: scored.append(logits.shape) or score(logits, *rest)
    with torch.profiler.profile(record_shapes=True) as profile:
        rows, run = [], runner.model.first_part
        runner.model.first_part = lambda ids, *rest: rows.append(len(ids)) or run(ids, *rest)
        profile_run(runner)
    first_shapes = {(event.name, tuple(event.input_shapes[0])) for event in profile.events() if event.input_shapes}
    assert rows == [128]
    assert scored == [(runner.head.chunk_rows, tiny.VOCABULARY)]
    patches = 70 * 3 * 3  # the most tokens of an image, each pooled from 3 x 3
    assert any(name == "aten::scaled_dot_product_attention" and patches in shape for name, shape in first_shapes)
    assert all((kv.keys == 7).all() for kv in runner.caches)
    tables = [each.table for each in runner.head.processors if isinstance(each, TableProcessor)]
    assert {len(table) for table in tables} == {runner.max_requests}


def test_a_profile_run_that_runs_out_of_memory_names_the_option_to_lower(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    runner = tiny_llm().engine.runner
    monkeypatch.setattr(runner.model, "first_part", exhausted)
    with pytest.raises(ModelError, match="lower max_num_batched_tokens"):
        profile_run(runner)


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_the_forward_and_the_head_never_read_a_tensor_on_the_host(on_meta, quantization):
    """Meta tensors have no values, so reading one raises."""
    engine = LLM(SDAR, quantization=quantization).engine
    params = SamplingParams(temperature=0.7, top_k=5, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    params = replace(params, min_p=0.1, frequency_penalty=1, logit_bias={3: 1}, min_tokens=2, bad_words=["a b c"])
    parents = [engine.input_processor.prepare([5] * length, own) for length, own in ((9, params), (3, None))]
    for parent in parents:
        engine.add(parent)
    scheduled = engine.scheduler.schedule()
    engine.runner.min_unread = 1
    hidden = engine.runner.finish(engine.runner.forward(scheduled), scheduled, np.array([9, 10, 11, 15]))
    batch = SampleBatch([rows.request.plan.blocks[0] for rows in scheduled])
    proposals = engine.runner.head.propose(hidden, np.array([9, 10, 11, 15]), batch)
    assert hidden.shape == (16, 64) and not proposals.faults
    with pytest.raises(NotImplementedError, match="meta"):
        proposals.to_host()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_answers_the_demo(device, dtype):
    llm = LLM("demo", dtype=dtype, device=device.type)
    assert [o.outputs[0].text for o in llm.generate(["sort 7 3 9 1", "reverse planet"])] == ["1 3 7 9", "tenalp"]


@needs_gpu
def test_both_parts_give_the_authors_tokens_with_and_without_cuda_graphs(monkeypatch):
    monkeypatch.setattr("unmask.engine.worker.runner.GPU_PICKING_COST", 1)  # so that this small model leaves rows out
    graphed, eager = (LLM(SDAR, dtype="float32", enforce_eager=flag, num_pages=256) for flag in (False, True))
    captures = graphed.engine.runner.graphs.captures
    for llm in (graphed, eager):
        assert_conforms(CASES, run_cases(llm, CASES))
    assert graphed.engine.runner.graphs.captures == captures


@needs_gpu
def test_an_engine_gets_the_memory_of_one_that_was_dropped():
    pages = []
    for _ in range(2):
        llm = LLM(SDAR, dtype="float32", gpu_memory_utilization=0.5, max_num_seqs=2**16)
        assert_conforms(CASES[:2], run_cases(llm, CASES[:2]))
        pages.append(llm.engine.stats().num_pages)
        del llm
    assert pages[1] > 0.9 * pages[0]
