"""What approximate_cache="delayed" saves on `sdar-small`, and what it costs in accuracy on `demo`'s tasks."""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from bench.shapes import SMALL_SDAR, model_folder
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.demo.tasks import TASKS

BLOCK_SIZE = 32
RULES = {"threshold 0.9": SamplingParams(), "static, 1 a step": SamplingParams(commit="static")}


def speed(requests: int, prompt_tokens: int, blocks: int, steps: int) -> None:
    """The two engines take turns by the step, so that a slow spell touches both."""
    rng = random.Random(0)
    prompts = [rng.choices(range(1000), k=prompt_tokens) for _ in range(requests)]
    exact = SamplingParams(
        commit="static", block_size=BLOCK_SIZE, steps=steps, max_tokens=blocks * BLOCK_SIZE, ignore_eos=True, seed=0
    )
    with TemporaryDirectory() as folder:
        path = model_folder(SMALL_SDAR, Path(folder))
        engines = [LLM(path, load_format="dummy", max_model_len=1024).engine for _ in range(2)]
    for engine, params in zip(engines, (exact, replace(exact, approximate_cache="delayed")), strict=True):
        for prompt in prompts:
            engine.add(engine.input_processor.prepare(prompt, params), caller=0)
    seconds, cpu_seconds = [0.0, 0.0], [0.0, 0.0]
    while any(engine.has_work for engine in engines):
        for number, engine in enumerate(engines):
            started, cpu_started = time.perf_counter(), time.process_time()
            engine.step()
            seconds[number] += time.perf_counter() - started
            cpu_seconds[number] += time.process_time() - cpu_started
    before, after = (engine.stats() for engine in engines)
    print(
        f"{requests} requests, {prompt_tokens} + {exact.max_tokens} tokens, {steps} steps a block: "
        f"{after.rows / before.rows:.2f}x the rows, {seconds[0] / seconds[1]:.2f}x the tokens/s "
        f"({before.generated_tokens / seconds[0]:.1f} to {after.generated_tokens / seconds[1]:.1f}), "
        f"{cpu_seconds[0] / cpu_seconds[1]:.2f}x by CPU time"
    )


def accuracy(count: int) -> None:
    llm = LLM("demo", enable_prefix_caching=False)
    problems = [problem for task in TASKS.values() for problem in task.unseen(count)]
    print(f"\n| rule | cache | {' | '.join(TASKS)} | all | rows |\n" + "|---" * (len(TASKS) + 4) + "|")
    for rule, params in RULES.items():
        for cache in (None, "delayed"):
            rows = llm.engine.stats().rows
            prompts = [problem.prompt for problem in problems]
            outputs = llm.generate(prompts, replace(params, approximate_cache=cache), use_tqdm=False)
            right = [(p.task, p.check(output.outputs[0].text)) for p, output in zip(problems, outputs, strict=True)]
            scores = [mean(ok for own, ok in right if own is task) for task in TASKS.values()]
            cells = " | ".join(f"{score:.1%}" for score in [*scores, mean(scores)])
            print(f"| {rule} | {cache} | {cells} | {llm.engine.stats().rows - rows} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=32, help="0 leaves the timing out")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--blocks", type=int, default=1, help="in each answer")
    parser.add_argument("--steps", type=int, default=32, help="for each block; SDAR's default is one a token")
    parser.add_argument("--problems", type=int, default=200, help="per task; 0 leaves the accuracy out")
    arguments = parser.parse_args()
    print(hardware())
    if arguments.requests:
        speed(arguments.requests, arguments.prompt_tokens, arguments.blocks, arguments.steps)
    if arguments.problems:
        accuracy(arguments.problems)


if __name__ == "__main__":
    main()
