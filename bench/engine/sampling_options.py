"""What each sampling option costs on the CPU: its time over that of the plain run, at an equal number of steps.

Times are CPU time on one thread, so other work on the machine matters little. The plain run draws at temperature 1.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import unmask
from bench.shapes import SHAPES, model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams

PROMPT, REQUESTS = 8, 2  # The prompts are short, so that the head's share of the time is as large as it gets.
TOKENIZER = str(Path(unmask.__file__).parent / "demo" / "demo")
PLAIN = {
    "sdar-small": SamplingParams(max_tokens=16, block_size=8, steps=2, temperature=1, top_k=0, top_p=1),
    "diffusion-gemma-small": SamplingParams(max_tokens=64, steps=3, confidence_threshold=1e-30, temperature=1),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "temperature=0": {"temperature": 0},
    "temperature=0.7": {"temperature": 0.7},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
    "min_p": {"min_p": 0.05},
    "repetition_penalty": {"repetition_penalty": 1.2},
    "presence_penalty": {"presence_penalty": 0.5},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "logit_bias": {"logit_bias": dict.fromkeys(range(100, 400), 1.0)},
    "allowed_token_ids": {"allowed_token_ids": list(range(100, 1100))},
    "bad_words": {"bad_words": ["x", "two words", "another"]},
    "stop": {"stop": ["never written"]},
    "min_tokens": {"min_tokens": 8, "stop_token_ids": [7]},
    "logprobs=0": {"logprobs": 0},
    "logprobs=5": {"logprobs": 5},
    "logprobs=20": {"logprobs": 20},
    "logprobs=64": {"logprobs": 64},
}


def cpu_seconds(llm: LLM, params: SamplingParams) -> tuple[float, list[int]]:
    """The time of one batch, and the steps that its requests took."""
    prompts = [list(range(first, first + PROMPT)) for first in range(10, 10 + REQUESTS)]
    start = time.process_time()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return time.process_time() - start, [output.metrics.denoising_steps for output in outputs]


def measure(shape: str, names: list[str], rounds: int) -> None:
    with TemporaryDirectory() as folder:
        model = model_folder(SHAPES[shape], Path(folder))
        llm = LLM(model, tokenizer=TOKENIZER, load_format="dummy", device="cpu", enable_prefix_caching=False)
    plain = replace(PLAIN[shape], ignore_eos=True, seed=0)
    lacking = llm.engine.scheme.lacking(llm.engine.input_processor.resolve(plain))
    honoured = [name for name in names if lacking.keys().isdisjoint(OPTIONS[name])]
    runs = {"plain": plain} | {name: replace(plain, **OPTIONS[name]) for name in honoured}
    results = [{name: cpu_seconds(llm, params) for name, params in runs.items()} for _ in range(rounds)]
    best = {name: min(result[name] for result in results) for name in runs}
    seconds, steps = best.pop("plain")
    print(f"{shape}: the plain run takes {seconds * 1000:.0f} ms")
    for name, (own_seconds, own_steps) in best.items():
        assert own_steps == steps, f"{name} changed the number of steps"
        print(f"  {name:20} {own_seconds / seconds:.2f}x", flush=True)
    if refused := [name for name in names if name not in honoured]:
        print(f"  it refuses {', '.join(refused)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=PLAIN, default=list(PLAIN))
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    for shape in args.shapes:
        measure(shape, args.options, args.rounds)


if __name__ == "__main__":
    main()
