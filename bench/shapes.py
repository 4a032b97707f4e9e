"""Model shapes for benchmarks on dummy weights."""

import json
from pathlib import Path
from typing import Any

SMALL_SDAR = {
    "model_type": "sdar",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 2048,
    "vocab_size": 32768,
    "max_position_embeddings": 8192,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def model_folder(config: dict[str, Any], folder: Path) -> Path:
    """All that `load_format="dummy"` needs."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
