"""A config key that asks for arithmetic that the family lacks is refused, and one that changes nothing is not."""

import pytest

from tests.families.support import model_of, random_prompt, raw_logits
from tests.support import DATA, edited_copy
from unmask import ModelError

QWEN3 = {"model_type": "qwen3", "architectures": None, "auto_map": None}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
IDS = random_prompt(12)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llada", {"architectures": ["LLaDAVModel"]}, "LLaDAVModel, which .*; LLaDAModelLM or LLaDAMoEModel is"),
        ("llada", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("llada", {"multi_query_attention": True}, "multi_query_attention=True"),
        ("llada2", {"rotary_dim": 32}, "rotary_dim=32"),
        ("llada2", {"use_rmsnorm": False}, "use_rmsnorm=False"),
        ("llada2", {"delete_token_id": 314}, "delete_token_id=314"),
        ("sdar", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("sdar", {"rope_scaling": {"mrope_section": [4, 6, 6]}}, "mrope_section"),
        ("sdar", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("sdar_moe", {"expert_capacity": 4}, "expert_capacity=4"),
        ("dream", SLIDING, "use_sliding_window=True .* max_model_len=8,"),
        ("a2d_bd3lm", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("nemotron", {"sliding_window": 8}, "sliding_window=8"),
        ("llada", {"alibi": True}, "alibi=True"),
        ("llada", {"scale_logits": True}, "scale_logits=True"),
        ("llada2", {"score_function": "softmax"}, "score_function"),
        ("llada2", {"n_group": 3}, "n_group"),
        ("sdar_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("llada2", {"topk_method": "greedy"}, "topk_method"),
        ("sdar", {"mup_enabled": True}, "mup_enabled=True"),
        ("dream", {"use_parallel_block": True}, "use_parallel_block=True"),
        ("llada2", {"swiglu_limit": 7.0}, "swiglu_limit=7.0"),
        ("sdar", {"use_relay": True}, "use_relay=True"),
        ("sdar", QWEN3 | {"mup_enabled": True}, "mup_enabled=True"),
        ("sdar", QWEN3 | {"use_parallel_block": True}, "use_parallel_block=True"),
        ("sdar", QWEN3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("sdar", QWEN3 | {"auto_map": {"AutoModel": "own.Model"}, "head_gate": True}, "head_gate=True"),
        ("sdar", QWEN3 | SLIDING | {"layer_types": ["linear_attention"] * 3}, "layer_types"),
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(tmp_path, family, config, message):
    with pytest.raises(ModelError, match=message):
        model_of(edited_copy(DATA / family, tmp_path / "model", config))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bert", {"is_causal": True}),
        ("roberta", {"is_decoder": True}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("modernbert", {"is_causal": True}),
        ("modernbert", {"sliding_window": 3}),
        ("modernbert", {"head_dim": 8}),
        ("modernbert", {"mlp_bias": True}),
    ],
    ids=str,
)
def test_so_is_a_masked_lms(masked_lms, tmp_path, kind, config):
    with pytest.raises(ModelError, match=f"{next(iter(config))}="):
        model_of(edited_copy(masked_lms[kind][0], tmp_path / "model", config))


@pytest.mark.parametrize(
    ("family", "base", "extra"),
    [
        ("sdar", {}, {"use_liger_kernel": True, "router_aux_loss_coef": 0.1, "training_attention_backend": "flex"}),
        ("sdar", {}, {"rope_interleaved": False, "mup_enabled": False}),
        (
            "sdar",
            {},
            {"max_grad_norm": 1.0, "gradient_clipping": 1.0, "layerwise_lr_decay": 0.9, "warmup_enabled": True},
        ),
        ("dream", {}, {"freeze_embeddings": True, "recompute_num_layers": 2, "use_sequence_parallel": True}),
        ("sdar_moe", {}, {"expert_parallel_size": 8, "router_jitter_noise": 0.01, "use_deepep": True}),
        ("sdar", {}, SLIDING | {"max_window_layers": 3}),  # no layer is deep enough to slide
        ("dream", {}, SLIDING | {"sliding_window": 128}),  # the whole context
        ("dream", {}, SLIDING | {"sliding_window": None}),
        ("fast_dllm_v2", {}, SLIDING),  # its layer_types are all full
        ("llada2", {}, {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("sdar", QWEN3, {"dual_chunk_attention_config": {"chunk_size": 262144}, "layer_norm_eps": 1e-5}),
        ("sdar", QWEN3 | {"rope_scaling": YARN}, {"rope_scaling": YARN | {"attn_factor": 0.878}}),  # DeepSeek-R1's
        ("sdar", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"max_position_embeddings": 4096}}),
        ("bert", {}, {"embedding_size": 64, "directionality": "bidi"}),
    ],
)
def test_a_key_that_the_familys_own_code_gives_no_effect_changes_nothing(request, tmp_path, family, base, extra):
    folder = request.getfixturevalue("masked_lms")[family][0] if family == "bert" else DATA / family
    plain, edited = (edited_copy(folder, tmp_path / name, own) for name, own in (("a", base), ("b", base | extra)))
    assert raw_logits(model_of(edited), IDS).equal(raw_logits(model_of(plain), IDS))
