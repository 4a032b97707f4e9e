"""The small SDAR with int8 weights and activations, beside float32: `python -m bench.cpu_kernels.int8_sdar`.

32 requests of 32 to 256 tokens get 64 new tokens each, in blocks of 16. The share of the ceiling counts two operations
per weight and row. The ceiling is the fastest large int8 matmul here, of ours and oneDNN's.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

from bench.shapes import SMALL_SDAR, TINY_SDAR
from bench.timing import best_seconds, hardware
from unmask import EngineConfig, SamplingParams
from unmask.cli.bench.offline import Offline, dummy_engine
from unmask.cli.bench.results import table
from unmask.cli.bench.workload import Load, random_items, spread
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.formats.int8 import Int8Tensor

PARAMS = SamplingParams(max_tokens=64, block_size=16, commit="static", steps=4, ignore_eos=True, seed=0)
WAYS = {"float32": {}, "int8": {"quantization": "int8", "quantize_activations": True}}


def ceilings(kernels: CpuKernels, size: int) -> dict[str, float]:
    """Operations per second."""
    codes, x = torch.randint(-127, 128, (size, size), dtype=torch.int8), torch.randn(size // 4, size)
    weight = kernels.new_weight((size, size), "int8")
    weight.write(0, Int8Tensor(codes, torch.ones(size)))
    packed = torch.ops.onednn.qlinear_prepack(codes, list(x.shape))
    operands = codes[: len(x)].abs().to(torch.uint8), 1.0, 0, packed, torch.ones(size), torch.zeros(size).long(), None
    matmuls = {
        "unmask": partial(kernels.linear, x, weight),
        "oneDNN": partial(torch.ops.onednn.qlinear_pointwise, *operands, 1.0, 0, torch.float32, "none", [], ""),
    }
    times = best_seconds(*matmuls.values())
    return {name: 2 * len(x) * size * size / seconds for name, seconds in zip(matmuls, times, strict=True)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="timed runs of each, of which the fastest counts")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check that this script runs")
    args = parser.parse_args(arguments)
    shape, config = TINY_SDAR if args.tiny else SMALL_SDAR, EngineConfig(device="cpu", enable_prefix_caching=False)
    offlines = {name: Offline(dummy_engine(shape, replace(config, **options))) for name, options in WAYS.items()}
    items = [replace(item, params=PARAMS) for item in random_items(spread(32, 256, 32), shape["vocab_size"] - 1)]
    kernels = offlines["int8"].engine.kernels
    rounds, rates = [], []
    for _ in range(args.rounds):
        rounds.append([offline.run(items, Load()) for offline in offlines.values()])
        rates.append(ceilings(kernels, 256 if args.tiny else 2048))
    wide, narrow = (min(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True))

    print(f"{hardware()}; the {kernels.build} build\n")
    rows = [
        [
            name,
            f"{32 * 64 / run.seconds:.0f}",
            f"{run.tokens_per_forward:.2f}",
            f"{run.engine.matmul_flops / run.seconds / 1e9:.0f}",
        ]
        for name, run in zip(WAYS, (wide, narrow), strict=True)
    ]
    print(table(["", "tokens/s", "tokens/forward", "GOP/s"], rows))
    print(f"\nint8 is {wide.seconds / narrow.seconds:.2f}x as fast")
    best = {name: max(each[name] for each in rates) for name in rates[0]}
    share = narrow.engine.matmul_flops / narrow.seconds / max(best.values())
    print(
        f"That is {share:.0%} of the int8 ceiling:",
        ", ".join(f"{n} {rate / 1e9:.0f} GOP/s" for n, rate in best.items()),
    )


if __name__ == "__main__":
    main()
