"""Quantized activations and the FP8 KV cache, as options of the engine."""

import pytest
import torch

from tests.support import DATA, SDAR, load_cases, run_cases, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams
from unmask.engine.worker.kv_pools import KVBudget
from unmask.kernels.interface import AttentionBatch, HeadTransform
from unmask.kernels.reference import ReferenceKernels
from unmask.models.loading.quantize import quantize_checkpoint

MOE, CASES = DATA / "sdar_moe", load_cases("sdar_moe")[:3]


def scores(llm):
    return [output.outputs[0].cumulative_logprob for output in run_cases(llm, CASES, logprobs=0)]


@pytest.mark.parametrize("quantization", ["int8", "fp8", "fp8_block", "nvfp4"])
def test_quantized_activations_change_scores_and_do_not_depend_on_the_batch(quantization):
    options = {"backend": "reference", "quantization": quantization}
    llm = tiny_llm(MOE, **options, quantize_activations=True, enable_prefix_caching=False)
    assert token_ids(run_cases(llm, CASES)) == [token_ids(run_cases(llm, [case]))[0] for case in CASES]
    assert scores(llm) != scores(tiny_llm(MOE, **options))


def test_an_fp8_cache_takes_a_quarter_of_the_bytes_and_the_budget_knows():
    sizes = {}
    for dtype in ("auto", "fp8"):
        llm = tiny_llm(MOE, backend="reference", kv_cache_dtype=dtype, num_pages=32)
        engine = llm.engine
        budget = KVBudget(engine.model, engine.config, "cpu")
        caches = [engine.kernels.new_kv_cache(32, 16, *shape) for shape in engine.model.kv_shapes]
        sizes[dtype] = sum(cache.keys.nbytes + cache.values.nbytes for cache in caches)
        assert budget.nbytes(budget.fixed(32)) == sizes[dtype]
        assert all(score < 0 for score in scores(llm))
    assert sizes["auto"] == 4 * sizes["fp8"]


def test_an_fp8_cache_rounds_to_even_and_saturates():
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32).configure(kv_cache_dtype="fp8")
    zero, one = torch.zeros(1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    batch = AttentionBatch(zero, zero, one, zero, torch.cat([zero, one]), zero, zero)
    cache, head = kernels.new_kv_cache(1, 16, 1, 4), torch.tensor([[[17.0, 19.0, -1e4, 0.3]]])
    q = kernels.store_kv(head, head, head, HeadTransform(), cache, batch)
    assert kernels.attend(q, cache, batch, 1.0).tolist() == [[16, 20, -448, 0.3125]]  # the one value that it sees


@pytest.mark.slow
def test_both_options_reach_every_rank():
    options = {"backend": "reference", "quantization": "fp8", "quantize_activations": True, "kv_cache_dtype": "fp8"}
    prompts, params, results = (
        [[token] for token in range(9)],
        SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True),
        [],
    )
    for size in (1, 2):
        with tiny_llm(SDAR, tensor_parallel_size=size, **options) as llm:
            results.append(torch.tensor([out.outputs[0].cumulative_logprob for out in llm.generate(prompts, params)]))
    assert (results[0] - results[1]).abs().median() < 1e-4  # another order of sums can tip a rounding in a few


def test_quantized_activations_need_quantized_weights():
    with pytest.raises(ParameterError, match="quantize_activations needs quantized weights"):
        tiny_llm(backend="reference", quantize_activations=True)


def test_options_that_may_harm_or_do_nothing_are_warned_of_once(tmp_path, caplog):
    quantize_checkpoint(str(DATA / "dream"), tmp_path / "packed", quantization="fp8")
    tiny_llm(DATA / "sdar", kv_cache_dtype="fp8")
    tiny_llm(tmp_path / "packed", quantization="fp8")
    assert "can ruin" not in caplog.text and "no effect" not in caplog.text
    tiny_llm(tmp_path / "packed", quantization="int8", kv_cache_dtype="fp8")
    assert caplog.text.count("can ruin") == caplog.text.count("has no effect: the checkpoint is fp8") == 1
