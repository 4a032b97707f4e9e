"""Model shapes for benchmarks on dummy weights: all that `load_format="dummy"` needs of a config.json."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def _sdar(hidden: int, layers: int, heads: tuple[int, int, int], mlp: int, **others: Any) -> Json:
    return {
        "model_type": "sdar",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "intermediate_size": mlp,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    } | others


def _diffusion_gemma(canvas: int, **text: Any) -> Json:
    """The text model alone, without the vision tower."""
    text["rope_parameters"] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }
    return {"model_type": "diffusion_gemma", "canvas_length": canvas, "dtype": "bfloat16", "text_config": text}


SHAPES = {
    "sdar-small": _sdar(
        768, 12, (12, 4, 64), 2048, vocab_size=32768, max_position_embeddings=8192, tie_word_embeddings=True
    ),
    "sdar-1.7b": _sdar(2048, 28, (16, 8, 128), 6144),
    "sdar-8b": _sdar(4096, 36, (32, 8, 128), 12288),
    "llada-8b": {
        "model_type": "llada",
        "d_model": 4096,
        "n_layers": 32,
        "n_heads": 32,
        "mlp_hidden_size": 12288,
        "vocab_size": 126464,
        "max_sequence_length": 4096,
        "rope_theta": 500000,
        "dtype": "bfloat16",
    },
    "llada2-mini": {
        "model_type": "llada2_moe",
        "unmask_variant": "2.0",
        "hidden_size": 2048,
        "num_hidden_layers": 20,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 5120,
        "first_k_dense_replace": 1,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_shared_experts": 1,
        "moe_intermediate_size": 512,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "vocab_size": 157184,
        "max_position_embeddings": 32768,
        "rope_theta": 600000,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
    "diffusion-gemma-small": _diffusion_gemma(
        canvas=64,
        vocab_size=32768,
        hidden_size=512,
        num_hidden_layers=6,
        intermediate_size=384,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
        num_global_key_value_heads=2,
        global_head_dim=128,
        num_experts=16,
        top_k_experts=4,
        moe_intermediate_size=128,
        sliding_window=128,
        max_position_embeddings=8192,
    ),
    "diffusion-gemma-26b": _diffusion_gemma(
        canvas=256,
        vocab_size=262144,
        hidden_size=2816,
        num_hidden_layers=30,
        intermediate_size=2112,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=256,
        num_global_key_value_heads=2,
        global_head_dim=512,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        sliding_window=1024,
        max_position_embeddings=262144,
    ),
}


def model_folder(config: Json, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
