"""The prompts that benchmarks share."""

import random

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXED_LENGTHS = (16, 20, 24, 32, 36, 44, 52, 60, 72, 84, 96, 112, 136, 160, 200, 256)  # 1,400 tokens
NEW_TOKENS = 64


def random_prompts(lengths: tuple[int, ...], vocabulary: int, seed: int = 0) -> list[list[int]]:
    """Token ids with no common prefix. They suit fixed-length runs, where the work does not depend on the text."""
    rng = random.Random(seed)
    return [rng.choices(range(100, vocabulary - 100), k=length) for length in lengths]
