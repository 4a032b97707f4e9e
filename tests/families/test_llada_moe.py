"""LLaDA-MoE, which has no reference outputs, against transformers' Qwen3-MoE under a plain decoding loop."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch

from tests.decoders.dense import DenseLoop, Request, Traits
from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import DATA, edited_copy, tiny_llm
from unmask import ModelError, SamplingParams

SHARED = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SHARED |= {"num_key_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 3, "max_position_embeddings": 256}
SHARED |= {"rope_theta": 50000, "rms_norm_eps": 1e-5, "tie_word_embeddings": False, "eos_token_id": 309}
OWN = {"model_type": "llada", "architectures": ["LLaDAMoEModel"], "expert_intermediate_size": 32, "qk_layernorm": True}
OWN |= {"dense_intermediate_size": 128, "moe_layer_freq": [1, 1], "shared_expert_intermediate_size": None}
OWN |= {"moe_router_score_function": "softmax", "routed_scaling_factor": 1, "partial_rotary_factor": 1}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder, and the reference's forward."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SHARED, moe_intermediate_size=32, norm_topk_prob=False)).eval()
    generator, folder = torch.Generator().manual_seed(0), tmp_path_factory.mktemp("llada_moe")
    for weight in model.parameters():
        weight.data.normal_(weight.dim() == 1, 0.3, generator=generator)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(SHARED | OWN))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / "llada2" / name, folder)

    @torch.inference_mode()
    def forward(ids, visible=None):
        everything = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
        return model(torch.tensor([ids]), attention_mask=everything, use_cache=False).logits[0]

    return folder, forward


@pytest.mark.parametrize("config", [{}, {"model_type": "lladamoe", "architectures": ["LLaDAMoEModelLM"]}])
def test_the_logits_under_either_of_its_names(made, tmp_path, config):
    folder, forward = made
    model, ids = model_of(edited_copy(folder, tmp_path / "model", config)), random_prompt(29)
    torch.testing.assert_close(raw_logits(model, ids), forward(ids), atol=1e-3, rtol=0)


def test_it_decodes_as_llada_with_llada2s_mask(made):
    folder, forward = made
    requests = [Request("static", max_tokens=16, steps=4), Request("threshold", max_tokens=16, threshold=0.3)]
    prompts, traits = [random_prompt(5), random_prompt(12)], Traits(310, (309,), "none", raw_confidence=True)
    outputs = tiny_llm(folder).generate(prompts, [SamplingParams(**asdict(request)) for request in requests])
    for prompt, request, output in zip(prompts, requests, outputs, strict=True):
        assert output.outputs[0].token_ids == DenseLoop(forward, traits, prompt, request).tokens


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("moe_layer_freq", [0, 1]),
        ("shared_expert_intermediate_size", 32),
        ("moe_router_enable_expert_bias", True),
        ("clip_qkv", 8.0),
    ],
)
def test_what_its_code_offers_and_no_published_model_uses_is_refused(made, tmp_path, key, value):
    with pytest.raises(ModelError, match=f"{key}="):
        model_of(edited_copy(made[0], tmp_path / "model", {key: value}))
