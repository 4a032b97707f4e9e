"""A batch job against `LLM.generate` on the same prompts. Loading the model is left out of both."""

import argparse
import contextlib
import io
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from bench.batch.common import arguments, demo_prompts, write_prompts
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.cli.main import run
from unmask.engine.engine import Engine

ENGINE = {"max_num_seqs": 16, "num_pages": 256}  # fewer places than rows, so that the job has to refill
PARAMS = {"max_tokens": 8, "temperature": 0}


@dataclass
class Totals:
    seconds: float = 0
    step_seconds: float = 0
    forwards: int = 0


def with_api(model: str, prompts: list[str]) -> tuple[float, list[str]]:
    llm = LLM(model, **ENGINE)  # cold, as the job's engine is
    started = time.perf_counter()
    outputs = llm.generate(prompts, SamplingParams(**PARAMS), use_tqdm=False)
    return time.perf_counter() - started, [output.outputs[0].text for output in outputs]


def with_job(model: str, prompts: list[str]) -> tuple[float, list[str]]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (ENGINE | PARAMS).items()]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as log:
        input, output = write_prompts(Path(folder, "in.jsonl"), prompts), Path(folder, "out.jsonl")
        status = run(arguments(input, output, "--ordered", "--model", model, *flags))
        if status or not (figures := re.search(r"rows in ([\d.]+) s", log.getvalue())):
            sys.exit(log.getvalue())
        return float(figures[1]), [json.loads(line)["text"] for line in output.read_text().splitlines()]


def timed_steps(totals: Totals) -> Callable[[Engine], object]:
    step = Engine.step

    def timed(engine: Engine) -> object:
        started = time.perf_counter()
        outputs = step(engine)
        totals.step_seconds += time.perf_counter() - started
        totals.forwards += 1
        return outputs

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    prompts, api, job, answers = demo_prompts(options.rows), Totals(), Totals(), set()
    turns = [(with_api, api), (with_job, job)]
    with_api(options.model, prompts[:1])  # the first run pays for the process's start
    for _ in range(options.rounds):  # short turns in alternating order, so that a slow spell touches both
        turns.reverse()
        for answer, totals in turns:
            with patch.object(Engine, "step", timed_steps(totals)):
                seconds, texts = answer(options.model, prompts)
            totals.seconds += seconds
            answers.add(tuple(texts))
    if len(answers) > 1:
        sys.exit("the answers differ")
    print(f"{hardware()}; the answers are equal")
    for name, totals in (("LLM.generate", api), ("unmask batch", job)):
        rate, outside = options.rows * options.rounds / totals.seconds, 1 - totals.step_seconds / totals.seconds
        print(f"{name}: {rate:.1f} rows/s, {totals.forwards} forwards, {outside:.1%} of the time outside Engine.step")
    print(f"the job has {api.seconds / job.seconds:.1%} of the throughput")


if __name__ == "__main__":
    main()
