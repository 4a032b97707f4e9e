"""Model shapes for benchmarks on dummy weights."""

from unmask.benchmark.shapes import SHAPES, model_folder

__all__ = ["SHAPES", "SMALL_SDAR", "TINY_SDAR", "model_folder"]

SMALL_SDAR = SHAPES["sdar-small"]
# For checking that a script runs, and for runs whose device work is left out.
TINY_SDAR = SMALL_SDAR | {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 64,
    "vocab_size": 1024,
}
