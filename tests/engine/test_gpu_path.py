"""The code that a GPU runs: static buffers, half precision, and a step with no host sync."""

import numpy as np
import pytest
import torch

from tests.support import SDAR, assert_conforms, load_cases, run_cases, tiny_llm, token_ids
from unmask import LLM, ModelError, SamplingParams
from unmask.kernels.select import select_kernels
from unmask.sampler.batch import SampleBatch

CASES = load_cases("sdar")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [{}, {"page_size": 1, "max_num_seqs": 3, "max_num_batched_tokens": 70}])
def test_padding_to_a_bucket_changes_nothing(backend, options):
    llm = tiny_llm(backend=backend, **options)
    llm.engine.runner.use_static_buffers()
    padded = []
    replay = llm.engine.runner.static
    llm.engine.runner.static = type(
        "Spy",
        (),
        {
            "padding": staticmethod(replay.padding),
            "__call__": lambda _, packed, *rest: padded.append(packed.rows) or replay(packed, *rest),
        },
    )()
    assert_conforms(CASES, run_cases(llm, CASES))
    assert len(set(padded)) > 2
    assert sum(padded) > llm.engine.stats().rows


def test_triton_kernels_pass_over_padding(device):
    llm = tiny_llm(backend="triton", device=device.type, dtype="float32")
    llm.engine.runner.use_static_buffers()
    cases = [case for case in CASES if case["name"] in ("one_step", "admit_all")]
    assert_conforms(cases, run_cases(llm, cases))


def test_a_forward_past_the_largest_bucket_runs_eagerly():
    llm = tiny_llm(enable_prefix_caching=False)
    llm.engine.runner.use_static_buffers()
    assert_conforms(CASES * 4, run_cases(llm, CASES * 4))


def test_the_rehearsal_that_sizes_the_pool_writes_no_kv():
    llm = tiny_llm(max_num_batched_tokens=128, num_pages=64)
    for cache in llm.engine.runner.caches:
        cache.keys.fill_(7)
    llm.engine.runner.profile_run()
    assert all((cache.keys == 7).all() for cache in llm.engine.runner.caches)


def test_a_rehearsal_that_runs_out_of_memory_names_the_option_to_lower(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    runner = tiny_llm().engine.runner
    monkeypatch.setattr(runner.model, "run", exhausted)
    with pytest.raises(ModelError, match="lower max_num_batched_tokens"):
        runner.profile_run()


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_the_forward_and_the_head_never_read_a_tensor_on_the_host(quantization, monkeypatch):
    """Meta tensors have no values, so any hidden sync raises."""
    pytest.importorskip("triton")
    monkeypatch.setattr("unmask.engine.engine.select_kernels", lambda *_: select_kernels("meta", "bfloat16", "triton"))
    engine = LLM(SDAR, quantization=quantization).engine
    params = SamplingParams(temperature=0.7, top_k=5, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    parents = [engine.input_processor.prepare([5] * length, own) for length, own in ((9, params), (3, None))]
    for parent in parents:
        engine.add(parent)
    hidden = engine.runner.forward(engine.scheduler.schedule())
    batch = SampleBatch([parent.answers[0].decoder.blocks[0] for parent in parents])
    proposals = engine.runner.head.propose(hidden, np.array([9, 10, 11, 15]), batch)
    assert hidden.shape == (16, 64)
    with pytest.raises(NotImplementedError, match="meta"):
        proposals.to_host()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_answers_the_demo(device, dtype):
    llm = LLM("demo", dtype=dtype, device=device.type)
    assert [o.outputs[0].text for o in llm.generate(["sort 7 3 9 1", "reverse planet"])] == ["1 3 7 9", "tenalp"]


@needs_gpu
def test_cuda_graphs_give_the_eager_tokens():
    graphed, eager = (LLM(SDAR, dtype="float32", enforce_eager=flag, num_pages=256) for flag in (False, True))
    assert graphed.engine.runner.static and not eager.engine.runner.static
    assert token_ids(run_cases(graphed, CASES)) == token_ids(run_cases(eager, CASES))


@needs_gpu
def test_an_engine_gets_the_memory_of_one_that_was_dropped():
    pages = []
    for _ in range(2):
        llm = LLM(SDAR, dtype="float32", gpu_memory_utilization=0.5, max_num_seqs=2**16)
        assert_conforms(CASES[:2], run_cases(llm, CASES[:2]))
        pages.append(llm.engine.stats().num_pages)
        del llm
    assert pages[1] > 0.9 * pages[0]
