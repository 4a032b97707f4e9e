"""Trains a built-in model from scratch on one CPU core: `python -m scripts.train_demo [--model demo-reasoning]`.

It needs a C++ compiler, for torch.compile.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer

from .demo_training import checkpoint, reasoning, reasoning_samples, samples
from .demo_training.batches import Sample, pack
from .demo_training.trainer import train

DECODING_DEFAULTS = {"block_size": 8, "commit": "threshold", "threshold": 0.9, "temperature": 0.0, "max_tokens": 64}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    tokenizer: Callable[[], Tokenizer]
    shape: Mapping[str, object]
    config: Callable[[Tokenizer], Mapping[str, object]]
    samples: Callable[[Tokenizer, random.Random], Iterator[Sample]]
    rows: int  # of a batch
    length: int  # of a row
    steps: int


RECIPES = {
    "demo": Recipe(
        tokenizer=checkpoint.build_tokenizer,
        shape=checkpoint.NETWORK,
        config=lambda _: {"decoding_defaults": DECODING_DEFAULTS},
        samples=samples.samples,
        rows=12,
        length=96,
        steps=2300,
    ),
    "demo-reasoning": Recipe(
        tokenizer=reasoning.build_tokenizer,
        shape=reasoning.NETWORK,
        config=reasoning.config,
        samples=reasoning_samples.samples,
        rows=8,
        length=128,
        steps=3000,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RECIPES, default="demo")
    parser.add_argument("--output", type=Path, help="by default, the built-in model's own folder")
    parser.add_argument("--steps", type=int, help="by default, as many as the built-in model had")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    recipe = RECIPES[args.model]
    output = args.output or Path(__file__).parents[1] / "unmask" / "demo" / args.model

    torch.set_num_threads(1)  # the order of a sum, and so the weights, would otherwise depend on the core count
    torch.set_flush_denormal(True)  # sharp attention makes denormals, which slow a CPU down
    torch.manual_seed(args.seed)
    tokenizer, network = recipe.tokenizer(), checkpoint.build_network(recipe.shape)
    print(f"{network.num_parameters():,} parameters")
    drawn = recipe.samples(tokenizer, random.Random(args.seed))
    batches = pack(drawn, recipe.rows, recipe.length, network.config.vocab_size)
    for progress in train(network, batches, recipe.steps if args.steps is None else args.steps):
        print(progress, flush=True)
        checkpoint.save(output, network, tokenizer, recipe.config(tokenizer))


if __name__ == "__main__":
    main()
