"""Kills a sampled job over shards at random moments, and checks that it ends with the output of an unbroken run.

python -m tests.stress.kills [--rows 1000]

Its rows mix schemas, penalties and approximate caches.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from pyarrow import json, parquet

from bench.batch.common import arguments, demo_prompts, write_shards
from unmask.batch.output.files import journal_of
from unmask.cli.main import run

MODEL = Path(__file__).parents[2] / "tests/data/llada"
FLAGS = (
    *("--model", MODEL, "--chat", "--seed", 1, "--temperature", 1, "--max-tokens", 16, "--block-size", 8),
    *("--ordered", "--max-num-seqs", 16),
)


def quiet_run(argv: list[str]) -> None:
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - until the process ends
    sys.exit(run(argv))


def start(input: Path, output: Path) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")  # saves each run the seconds that imports take
    context.set_forkserver_preload(
        ["unmask.batch.job", "unmask.batch.worker", "torch._dynamo", "transformers.tokenization_utils_tokenizers"]
    )
    process = context.Process(target=quiet_run, args=(arguments(input, output, *FLAGS),), daemon=True)
    process.start()
    return process


def lines_in(path: Path) -> int:
    try:
        return path.read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ending", default=".parquet", choices=(".parquet", ".jsonl", ".jsonl.gz", ".jsonl.zst"))
    options = parser.parse_args()
    rng, moments = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        input = write_shards(Path(folder, "shards"), demo_prompts(options.rows), 10, mixed=True)
        unbroken, broken = Path(folder, f"unbroken{options.ending}"), Path(folder, f"broken{options.ending}")
        growing = broken if options.ending == ".jsonl" else journal_of(broken)
        start(input, unbroken).join()
        growing.touch()
        # The last kill falls once every row is done, as the output is sorted or packed.
        for rows in [*sorted(rng.randrange(options.rows * 9 // 10) for _ in range(options.kills - 1)), options.rows]:
            process = start(input, broken)
            # One kill in four falls early in the run, as it checks its files, loads the model or reads the output.
            early = rows < options.rows and rng.random() < 0.25
            while not early and lines_in(growing) < rows and process.is_alive():
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.3 if early else 0.01))
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                sys.exit(f"a run ended by itself, with status {process.exitcode}")
            moments.append(lines_in(growing))
        (last := start(input, broken)).join()
        print(f"killed {len(moments)} times, with these rows done: {moments}")
        if last.exitcode or broken.read_bytes() != unbroken.read_bytes():
            sys.exit("the output differs from the unbroken run's")
        table = parquet.read_table(broken) if options.ending == ".parquet" else json.read_json(broken)
        if table["id"].to_pylist() != [f"q{i}" for i in range(options.rows)]:
            sys.exit("rows are missing or repeated")
        print(f"all {options.rows:,} rows are there once, and equal the unbroken run's byte for byte")


if __name__ == "__main__":
    main()
