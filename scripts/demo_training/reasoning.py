"""What `demo-reasoning` adds to the tokenizer, the network's shape and config.json."""

from tokenizers import Tokenizer

from unmask.demo.arithmetic import MAX_VALUE

from . import checkpoint

THINK, END_THINK, THOUGHT_PAD = "<think>", "</think>", "<|thought_pad|>"
SIZE_TOKENS = {size: f"<|size_{size}|>" for size in (6, 12)}
# One token each. That keeps samples short, makes a sum one look-up, and puts a spaced chain at a bare one's positions.
PIECES = [*map(str, range(10, MAX_VALUE + 1)), " + ", " - ", " * "]
PIECES += ["What is ", "The answer is ", "\\boxed{", "Notes:", "Steps:"]
NETWORK = {**checkpoint.NETWORK, "vocab_size": 304, "hidden_size": 96, "intermediate_size": 192}


def build_tokenizer() -> Tokenizer:
    tokenizer = checkpoint.build_tokenizer()
    tokenizer.add_special_tokens([THINK, END_THINK, THOUGHT_PAD, *SIZE_TOKENS.values()])
    tokenizer.add_tokens(PIECES)
    return tokenizer


def config(tokenizer: Tokenizer) -> dict[str, object]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        **NETWORK,
        "reasoning": {
            "mode": "adaptive",
            "prompt_attention": "causal",
            "block_sizes": list(SIZE_TOKENS),
            "size_token_ids": {str(size): tokenizer.token_to_id(token) for size, token in SIZE_TOKENS.items()},
            "think_token_id": tokenizer.token_to_id(THINK),
            "end_think_token_id": tokenizer.token_to_id(END_THINK),
            "thought_pad_token_id": tokenizer.token_to_id(THOUGHT_PAD),
        },
        "decoding_defaults": {"commit": "threshold", "threshold": 0.9, "temperature": 0.0, "max_tokens": 64},
    }
