"""Inputs and runs that the batch benchmarks share."""

import json
import os
import random
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path

import psutil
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
    cpu_seconds: float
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
        # Memory is sampled, since on Linux the peak that `wait4` gives is never below this process's own.
        process, peak = psutil.Popen(command, stderr=file, cwd=checkout), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.ZombieProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    _, status, usage = ended
    log = log_path.read_text()
    figures = re.search(r"rows in ([\d.]+) s: (.*)", log)
    if status or not figures:
        sys.exit(log)
    return Run(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, float(figures[1]), peak, figures[2])
