"""How the time and memory of `unmask batch` grow with its input, and what a resume costs."""

import argparse
import tempfile
from pathlib import Path

from bench.batch.common import demo_prompts, run_command, write_prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("--rows", type=int, nargs=2, default=(10_000, 100_000))
    options, flags = parser.parse_known_args()
    runs = []
    with tempfile.TemporaryDirectory() as name:
        for rows in options.rows:
            files = write_prompts(Path(name, f"{rows}.jsonl"), demo_prompts(rows)), Path(name, f"{rows}.out")
            runs.append(run := run_command(*files, "--chat", *flags))
            times = f"{run.answering_seconds:.1f} s answering, {run.seconds:.1f} s in all"
            print(f"{rows:,} rows: {times}, peak {run.peak_bytes / 1e6:.0f} MB; {run.figures}", flush=True)
        files[1].write_bytes(files[1].read_bytes()[:-10])
        print(f"resuming after a torn last line: {run_command(*files, '--chat', *flags).seconds:.1f} s in all")
    small, large = runs
    print(
        f"{options.rows[1] / options.rows[0]:g}x the rows: {large.answering_seconds / small.answering_seconds:.2f}x "
        f"the time, {large.peak_bytes / small.peak_bytes:.3f}x the memory"
    )


if __name__ == "__main__":
    main()
