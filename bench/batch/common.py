"""Inputs and runs that the batch benchmarks share."""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path

import pyarrow
from pyarrow import parquet

from unmask.demo.tasks import TASKS

SCHEMA = {"type": "array", "items": {"enum": [1, 2, 3, True]}, "minItems": 2, "maxItems": 2}
# Settings that give a request state of its own. An approximate cache needs a bidirectional model.
MIX = {
    "repetition_penalty": (None, 1.5),
    "frequency_penalty": (None, 1.0),
    "structured_outputs": (None, json.dumps({"json": SCHEMA, "disable_any_whitespace": True})),
    "approximate_cache": (None, "prefix", "dual"),
}


@dataclass(frozen=True)
class Run:
    seconds: float  # of the whole process
    answering_seconds: float  # from the first row to the last
    peak_bytes: int
    figures: str  # the command's own line of rates


def write_prompts(path: Path, prompts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"id": f"q{i}", "prompt": text}) + "\n" for i, text in enumerate(prompts)))
    return path


def write_shards(folder: Path, prompts: list[str], count: int, mixed: bool = False) -> Path:
    """With `mixed`, the rows go through every combination of `MIX`."""
    folder.mkdir()
    columns = {"id": [f"q{i}" for i in range(len(prompts))], "prompt": prompts}
    if mixed:
        columns |= zip(MIX, zip(*islice(cycle(product(*MIX.values())), len(prompts)), strict=True), strict=True)
    table = pyarrow.table(columns)
    each = -(-len(prompts) // count)
    for n in range(count):
        parquet.write_table(table.slice(n * each, each), folder / f"part-{n:05}.parquet")
    return folder


def demo_prompts(count: int) -> list[str]:
    rng, tasks = random.Random(0), list(TASKS.values())
    return [rng.choice(tasks).draw(rng, held_out=False).prompt for _ in range(count)]


def arguments(input: Path, output: Path, *flags: object) -> list[str]:
    return ["batch", "--input", str(input), "--output", str(output), *map(str, flags)]


def run_command(
    input: Path, output: Path, *flags: object, program: Sequence[str] = ("-m", "unmask"), checkout: Path = Path()
) -> Run:
    started = time.perf_counter()
    command = [sys.executable, *program, *arguments(input, output, *flags)]
    with (log_path := output.with_suffix(".log")).open("w") as file:
        _, status, usage = os.wait4(subprocess.Popen(command, stderr=file, cwd=checkout).pid, 0)
    log = log_path.read_text()
    figures = re.search(r"rows in ([\d.]+) s: (.*)", log)
    if status or not figures:
        sys.exit(log)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(time.perf_counter() - started, float(figures[1]), peak, figures[2])
