"""A job from 50 shards to Parquet: its speed against `LLM.generate`, and how its memory grows with its input."""

import argparse
import gc
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from pyarrow import parquet

from bench.batch.common import demo_prompts, run_command, write_shards
from bench.timing import hardware
from unmask import LLM, SamplingParams

TURN_ROWS = 4000
MAX_TOKENS = 8  # one block, so that the job's own work on each row weighs as much as it can
FLAGS = ("--max-tokens", MAX_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=(10_000, 100_000))
    few, many = parser.parse_args().rows
    prompts, llm, params = demo_prompts(many), LLM("demo"), SamplingParams(max_tokens=MAX_TOKENS)
    llm.generate(prompts[:1], use_tqdm=False)
    gc.freeze()  # as the job does, or the baseline would be the slower for a reason that is easy to remove
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:

        def files(rows: int) -> tuple[Path, Path]:
            return write_shards(Path(folder, str(rows)), prompts[:rows], min(rows, 50)), Path(folder, f"{rows}.parquet")

        idle, small = run_command(*files(1), *FLAGS), run_command(*files(few), *FLAGS)
        input, output = files(many)
        job, texts, generating, paused = thread.submit(run_command, input, output, *FLAGS), [], 0.0, 0.0
        seconds = idle.seconds
        for first in range(0, many, TURN_ROWS):  # the two take equal turns, so that a slow spell touches both
            wait([job], seconds)
            running = [child for child in psutil.Process().children() if "batch" in child.cmdline()]
            for process in running:
                process.suspend()
            started = time.perf_counter()
            try:
                outputs = llm.generate(prompts[first : first + TURN_ROWS], params, use_tqdm=False)
            finally:
                seconds = time.perf_counter() - started
                for process in running:
                    process.resume()
            generating, paused = generating + seconds, paused + seconds * len(running)
            texts += [each.outputs[0].text for each in outputs]
        large = job.result()
        if parquet.read_table(output)["text"].to_pylist() != texts:
            sys.exit("the answers differ")
    api, whole = many / generating, many / (large.seconds - paused - idle.seconds)
    print(f"{hardware()}; the answers are equal")
    print(f"LLM.generate, in calls of {TURN_ROWS:,} rows: {api:,.0f} rows/s")
    print(
        f"the job, less the {idle.seconds:.1f} s that one of a single row takes: {whole:,.0f} rows/s, {whole / api:.1%}"
    )
    print(f"with them: {many / (large.seconds - paused) / api:.1%}")
    peaks = f"{small.peak_bytes / 1e6:.0f} MB for {few:,} rows and {large.peak_bytes / 1e6:.0f} MB for {many:,}"
    print(f"peak memory: {peaks}, {large.peak_bytes / small.peak_bytes:.3f}x")


if __name__ == "__main__":
    main()
