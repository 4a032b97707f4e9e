"""Trains the built-in model `demo` from scratch on one CPU core: `python -m scripts.train_demo`.

It needs a C++ compiler, for torch.compile.
"""

import argparse
import random
from pathlib import Path

import torch

from .demo_training import checkpoint
from .demo_training.batches import pack
from .demo_training.samples import samples
from .demo_training.trainer import train

DECODING_DEFAULTS = {"block_size": 8, "commit": "threshold", "threshold": 0.9, "temperature": 0.0, "max_tokens": 64}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "unmask" / "demo" / "demo")
    parser.add_argument("--steps", type=int, default=2300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)  # the order of a sum, and so the weights, would otherwise depend on the core count
    torch.set_flush_denormal(True)  # sharp attention makes denormals, which slow a CPU down
    torch.manual_seed(args.seed)
    tokenizer, network = checkpoint.build_tokenizer(), checkpoint.build_network()
    print(f"{network.num_parameters():,} parameters")
    batches = pack(
        samples(tokenizer, random.Random(args.seed)), rows=12, length=96, vocab_size=network.config.vocab_size
    )
    for progress in train(network, batches, args.steps):
        print(progress, flush=True)
        checkpoint.save(args.output, network, tokenizer, {"decoding_defaults": DECODING_DEFAULTS})


if __name__ == "__main__":
    main()
