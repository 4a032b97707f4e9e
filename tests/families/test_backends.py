"""Every network runs in NVFP4 and in shards, is exact in any batch on the CPU backend, and never waits for a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import DATA, edited_copy, thread_shards, tiny_llm
from unmask import SamplingParams
from unmask.models.loading.quantize import quantize_checkpoint

HEADS = {  # where each family's head has its values, and its own name if those are a table's
    **dict.fromkeys(("lm_head.weight", "model.transformer.ff_out.weight", "cls.predictions.decoder.weight")),
    "diffusion_head.weight": None,
    "model.embeddings.tok_embeddings.weight": "decoder.weight",
    "model.embed_tokens.weight": "lm_head.weight",
    "roberta.embeddings.word_embeddings.weight": "lm_head.decoder.weight",
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
IDS = random_prompt(37)


NETWORKS = ["sdar_moe", "llada2_1", "llada2_2", "nemotron", "a2d_bd3lm", "fast_dllm_v2", "llada", "dream"]


@pytest.fixture(params=[*NETWORKS, "bert", "roberta", "modernbert"])
def folder(request):
    if request.param not in NETWORKS:
        return request.getfixturevalue("masked_lms")[request.param][0]
    return DATA / request.param


def decoded_matrices(stored):
    for module in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
        packed = stored[f"{module}.weight"].long()
        codes = torch.stack([packed % 16, packed // 16], dim=-1).flatten(1)
        scales = stored[f"{module}.weight_scale"].float().repeat_interleave(16, 1) * stored[f"{module}.weight_scale_2"]
        yield f"{module}.weight", E2M1[codes % 8] * (1 - 2 * (codes // 8)) * scales


def test_nvfp4_equals_the_same_checkpoint_dequantized(folder, tmp_path):
    quantize_checkpoint(str(folder), tmp_path / "packed")
    matrices = dict(decoded_matrices(load_file(tmp_path / "packed" / "model.safetensors")))
    assert len(matrices) >= 12 and not any(name.endswith("mlp.gate.weight") for name in matrices)

    def dequantized(weights):
        source = next(name for name in HEADS if name in weights)
        values = weights[source].float()
        steps = values.abs().amax(1, keepdim=True) / 127
        weights.update(matrices | {HEADS[source] or source: (values / steps).round() * steps})  # the head is int8

    dense = edited_copy(folder, tmp_path / "dense", tensors=dequantized)

    packed = raw_logits(model_of(tmp_path / "packed"), IDS)
    torch.testing.assert_close(packed, raw_logits(model_of(dense), IDS), atol=1e-3, rtol=0)
    assert packed.equal(raw_logits(model_of(folder, quantization="nvfp4"), IDS))
    assert not packed.allclose(raw_logits(model_of(folder), IDS), atol=0.01)


@pytest.mark.parametrize("family", ["llada2_1", "a2d_bd3lm"])
def test_a_quantized_copy_decodes_as_its_source_whatever_its_name(family, tmp_path_factory):
    copy = tmp_path_factory.mktemp("models") / "llada2.0-mdlm"
    quantize_checkpoint(str(DATA / family), copy)
    params = SamplingParams(max_tokens=12, block_size=8)
    expected = tiny_llm(DATA / family, quantization="nvfp4").generate(IDS, params)[0]
    assert tiny_llm(copy).generate(IDS, params)[0].outputs == expected.outputs


def test_a_rows_logits_do_not_depend_on_how_many_rows_run(folder):
    model, causal = model_of(folder), torch.ones(len(IDS), len(IDS), dtype=torch.bool).tril()
    whole = raw_logits(model, IDS, causal)
    for rows in (8, 16, 24) if folder.name == "llada2_2" else (1, 2, 3, 9, 17):  # it routes in blocks of 8
        assert raw_logits(model, IDS[:rows], causal[:rows, :rows]).equal(whole[:rows])


def test_the_forward_reads_no_value_on_the_host(folder):
    """A tensor on the meta device has no values, so any read raises."""
    pytest.importorskip("triton")
    model = model_of(folder, ("meta", "bfloat16", "triton"), load_format="dummy")
    assert raw_logits(model, IDS).shape == (len(IDS), 320)


def test_two_shards_give_the_whole_models_logits(folder):
    with ThreadPoolExecutor(2) as ranks:
        for logits in ranks.map(lambda shard: raw_logits(model_of(folder, shard=shard), IDS), thread_shards()):
            torch.testing.assert_close(logits, raw_logits(model_of(folder), IDS), atol=1e-3, rtol=0)
