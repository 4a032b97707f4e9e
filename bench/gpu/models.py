"""A model on dummy weights at 1, 8, 32 and 128 requests, with and without CUDA graphs, and then its profile."""

import argparse
from dataclasses import replace

from bench.shapes import SHAPES, TINY_SDAR
from unmask import EngineConfig, SamplingParams
from unmask.benchmark.machine import describe_machine
from unmask.benchmark.offline import Offline, dummy_engine
from unmask.benchmark.probes import Profile
from unmask.benchmark.report import profile_table
from unmask.benchmark.sweep import Load
from unmask.benchmark.workload import random_items

GEMMA, PROMPT = "diffusion-gemma-26b", 128
PARAMS = {
    GEMMA: SamplingParams(max_tokens=256, steps=8, confidence_threshold=0, ignore_eos=True, seed=0),
    "sdar-8b": SamplingParams(max_tokens=32, block_size=4, commit="static", steps=2, ignore_eos=True, seed=0),
}
_SMALL = SHAPES["diffusion-gemma-small"]
_TOY = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_experts": 4, "intermediate_size": 32}
TOYS = {GEMMA: _SMALL | {"canvas_length": 8, "text_config": _SMALL["text_config"] | _TOY}, "sdar-8b": TINY_SDAR}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=PARAMS)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    counts, params = (1, 8, 32, 128), PARAMS[args.shape]
    if args.small:
        counts, params = (1, 2), replace(params, max_tokens=8, steps=2)
    config = EngineConfig(quantization="nvfp4" if args.shape == GEMMA else None, max_model_len=1024, max_num_seqs=128)
    engine = dummy_engine((TOYS if args.small else SHAPES)[args.shape], config)
    offline, runner = Offline(engine), engine.runner
    if args.small and not runner.graphs:
        runner.use_static_buffers()  # the same path, with a call in place of the replay
    graphs = runner.graphs
    items = [replace(item, params=params) for item in random_items([PROMPT] * counts[-1], engine.model.vocab_size - 1)]

    print(
        f"{describe_machine(engine.kernels)}\n{args.shape}{' as a toy' * args.small}, {config.quantization or 'dense'}"
    )
    print(f"{PROMPT} + {params.max_tokens} tokens.")
    if args.shape == GEMMA:
        print("The target on an H100 is a step in 10 ms at 1 request.")
    print("\n| requests | CUDA graphs | median step ms | forwards | tokens/s | tokens/forward |\n" + "|---" * 6 + "|")
    for count in counts:
        for static in dict.fromkeys([graphs, None]):
            runner.graphs = runner.head.graphs = static
            for _ in range(2):  # without graphs, the first run may compile
                run = offline.run(items[:count], Load())
            if any(outcome.tokens != params.max_tokens for outcome in run.outcomes):
                raise SystemExit(f"requests failed: { {outcome.error for outcome in run.outcomes} }")
            step = f"{run.engine.median_step_seconds * 1e3:.2f} | {run.engine.forwards}"
            speed = f"{count * params.max_tokens / run.seconds:,.0f} | {run.tokens_per_forward:.1f}"
            print(f"| {count} | {'on' if runner.graphs else 'off'} | {step} | {speed} |")
    with Profile(engine).recording() as profile:
        offline.run(items[:1], Load())
    print(f"\nOne request, waiting for each kernel\n\n{profile_table(profile.shares())}")


if __name__ == "__main__":
    main()
