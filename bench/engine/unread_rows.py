"""What leaving unread rows out of the last layer saves, by default and if even a single one is left out.

Three engines take turns by the step, on one thread. Each figure is a run's CPU time against that with no row left out.
"""

import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.shapes import SMALL_SDAR, model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams

STEPS = 4  # for each block
NEVER = 2**30
# The model, the requests, the block size, and the blocks in each answer.
WORKLOADS = [
    ("demo", 1, 8, 60),
    ("demo", 32, 8, 60),
    ("sdar-small", 1, 4, 32),
    ("sdar-small", 1, 32, 8),
    ("sdar-small", 32, 4, 4),
]


def seconds_of(llms: list[LLM], requests: int, block_size: int, blocks: int) -> list[float]:
    rng, tokens = random.Random(0), blocks * block_size
    params = SamplingParams(commit="static", block_size=block_size, steps=STEPS, max_tokens=tokens, ignore_eos=True)
    engines, seconds = [llm.engine for llm in llms], [0.0] * len(llms)
    for _ in range(requests):
        prompt = rng.choices(range(256), k=block_size)
        for engine in engines:
            engine.add(engine.input_processor.prepare(prompt, params), caller=0)
    while any(engine.has_work for engine in engines):
        for number, engine in enumerate(engines):
            started = time.thread_time()
            engine.step()
            seconds[number] += time.thread_time() - started
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        small = model_folder(SMALL_SDAR, Path(folder))
        models = {
            "demo": [LLM("demo", device="cpu") for _ in range(3)],
            "sdar-small": [LLM(small, load_format="dummy", device="cpu") for _ in range(3)],
        }
    for never, _, always in models.values():
        never.engine.runner.min_unread, always.engine.runner.min_unread = NEVER, 1
    print(f"{hardware()}\n\n| model | requests | block size | by default | always |\n" + "|---" * 5 + "|")
    for name, requests, block_size, blocks in WORKLOADS:
        seconds_of(models[name], 1, block_size, 1)  # so that no engine pays for a first call
        never, default, always = seconds_of(models[name], requests, block_size, blocks)
        print(f"| {name} | {requests} | {block_size} | {default / never:.3f}x | {always / never:.3f}x |", flush=True)


if __name__ == "__main__":
    main()
