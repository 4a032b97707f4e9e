"""The engine on the Triton kernels with 8-bit weights, inputs and KV. Its start also checks each of their kernels."""

import pytest

from tests.support import DATA, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams
from unmask.kernels.select import select_kernels

pytestmark = pytest.mark.slow

MOE, PROMPTS = DATA / "sdar_moe", [[5, 9, 17, 4], [30, 31, 32, 33, 40, 41, 42, 43]]
PARAMS = SamplingParams(max_tokens=4, steps=2, temperature=0, logprobs=0, ignore_eos=True)


def generate(backend, device="cpu", **options):
    return tiny_llm(MOE, backend=backend, device=device, dtype="float32", **options).generate(PROMPTS, PARAMS)


def scores(outputs):
    return [output.outputs[0].cumulative_logprob for output in outputs]


def test_fp8_weights_and_kv_give_the_references_tokens(device):
    options = {"quantization": "fp8_block", "quantize_activations": False, "kv_cache_dtype": "fp8"}
    actual, expected = generate("triton", device.type, **options), generate("reference", **options)
    assert token_ids(actual) == token_ids(expected)
    assert scores(actual) == pytest.approx(scores(expected), abs=0.01)


def test_int8_inputs_give_the_references_tokens_when_it_groups_them_alike(device, monkeypatch):
    monkeypatch.setattr("unmask.kernels.reference.ACTIVATION_GROUP", 128)
    options = {"quantization": "int8", "quantize_activations": True}
    actual, expected = generate("triton", device.type, **options), generate("reference", **options)
    assert token_ids(actual) == token_ids(expected)
    assert scores(actual) == pytest.approx(scores(expected), abs=0.01)


def test_nvfp4_inputs_are_refused_on_an_h100(monkeypatch):
    kernels = select_kernels("meta", "bfloat16", "triton").configure(quantize_activations=True)
    monkeypatch.setattr("unmask.engine.worker.start.select_kernels", lambda *_: kernels)
    with pytest.raises(ParameterError, match=r"quantize_activations with nvfp4 weights needs .* 10\.0"):
        generate("triton", quantization="nvfp4", quantize_activations=True)
