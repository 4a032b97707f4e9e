"""`unmask batch` in its own process, and on one and two single-thread replicas of a local Ray."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench.batch.common import demo_prompts, run_command, write_prompts

SETUPS = {
    "no Ray": (),
    "1 replica": ("--replicas", 1, "--cpus-per-replica", 1),
    "2 replicas": ("--replicas", 2, "--cpus-per-replica", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8000)
    rows = parser.parse_args().rows
    os.environ["OMP_NUM_THREADS"] = "1"
    seconds, outputs = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        input = write_prompts(Path(folder, "in.jsonl"), demo_prompts(rows))
        for name, flags in SETUPS.items():
            output = Path(folder, f"{name}.jsonl")
            run = run_command(input, output, "--chat", "--seed", 0, "--temperature", 1, "--ordered", *flags)
            seconds[name] = run.answering_seconds
            outputs.add(output.read_bytes())
            ratio, other = seconds["no Ray"] / seconds[name], run.seconds - run.answering_seconds
            print(f"{name}: {ratio:.2f}x; {run.figures}; {other:.1f} s to start and stop", flush=True)
    print(f"2 replicas are {seconds['1 replica'] / seconds['2 replicas']:.2f}x one")
    if len(outputs) > 1:
        sys.exit("the outputs differ")
    print("the outputs are equal, byte for byte")


if __name__ == "__main__":
    main()
