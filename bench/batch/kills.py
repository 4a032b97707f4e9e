"""Kills a sampled job at random moments, and checks that it ends with the output of an unbroken run."""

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

from bench.batch.common import arguments, demo_prompts, write_prompts
from unmask.cli.main import run

FLAGS = ("--chat", "--seed", 1, "--temperature", 1, "--ordered", "--max-num-seqs", 16)


def quiet_run(argv: list[str]) -> None:
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - until the process ends
    sys.exit(run(argv))


def start(input: Path, output: Path) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")  # saves each run the seconds that imports take
    context.set_forkserver_preload(
        ["unmask.batch.worker", "torch._dynamo", "transformers.tokenization_utils_tokenizers"]
    )
    process = context.Process(target=quiet_run, args=(arguments(input, output, *FLAGS),), daemon=True)
    process.start()
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, moments = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        input = write_prompts(Path(folder, "in.jsonl"), demo_prompts(options.rows))
        unbroken, broken = Path(folder, "unbroken.out"), Path(folder, "broken.out")
        start(input, unbroken).join()
        expected = unbroken.read_bytes()
        broken.touch()
        for size in sorted(rng.randrange(len(expected) * 9 // 10) for _ in range(options.kills)):
            process = start(input, broken)
            # One kill in four falls early in the run, as it checks its files, loads the model or reads the output.
            early = rng.random() < 0.25
            while not early and broken.stat().st_size < size and process.is_alive():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.3 if early else 0.02))
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                sys.exit(f"a run ended by itself, with status {process.exitcode}")
            moments.append(broken.read_bytes().count(b"\n"))
        start(input, broken).join()
        print(f"killed {len(moments)} times, with these rows done: {moments}")
        if broken.read_bytes() != expected or expected.count(b"\n") != options.rows:
            sys.exit("the output differs from the unbroken run's")
        print(f"all {options.rows:,} rows are there once, and equal the unbroken run's byte for byte")


if __name__ == "__main__":
    main()
