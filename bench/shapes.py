"""Model shapes for benchmarks on dummy weights."""

from unmask.cli.bench.shapes import SHAPES, model_folder

__all__ = ["SHAPES", "SMALL_LLADA", "SMALL_SDAR", "TINY_LLADA", "TINY_SDAR", "model_folder"]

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
# As in LLaDA-8B, the MLP is three times as wide as the model, and the head has about 7% of the layers' weights.
SMALL_LLADA = {
    "model_type": "llada",
    "d_model": 256,
    "n_layers": 4,
    "n_heads": 4,
    "mlp_hidden_size": 768,
    "vocab_size": 1024,
    "max_sequence_length": 4096,
    "rope_theta": 500000,
}
TINY_LLADA = SMALL_LLADA | {"d_model": 64, "n_layers": 1, "mlp_hidden_size": 64}
