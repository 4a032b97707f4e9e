"""A job from 50 shards to Parquet: its speed against `LLM.generate`, and how its memory grows with its input."""

import argparse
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

TURN_SECONDS, TURN_ROWS = 18, 4000
MAX_TOKENS = 8  # one block, so that the job's own work on each row weighs as much as it can
FLAGS = ("--max-tokens", MAX_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=(10_000, 100_000))
    few, many = parser.parse_args().rows
    prompts, llm, params = demo_prompts(many), LLM("demo"), SamplingParams(max_tokens=MAX_TOKENS)
    llm.generate(prompts[:1], use_tqdm=False)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:

        def files(rows: int) -> tuple[Path, Path]:
            return write_shards(Path(folder, str(rows)), prompts[:rows], min(rows, 50)), Path(folder, f"{rows}.parquet")

        idle, small = run_command(*files(1), *FLAGS), run_command(*files(few), *FLAGS)
        input, output = files(many)
        job, texts, paused = thread.submit(run_command, input, output, *FLAGS), [], 0.0
        while not wait([job], TURN_SECONDS).done:  # the two take turns, so that a slow spell touches both
            (process,) = (child for child in psutil.Process().children() if "batch" in child.cmdline())
            process.suspend()
            started = time.perf_counter()
            try:
                outputs = llm.generate(prompts[len(texts) : len(texts) + TURN_ROWS], params, use_tqdm=False)
            finally:
                paused += time.perf_counter() - started
                process.resume()
            texts += [each.outputs[0].text for each in outputs]
        large = job.result()
        if not texts or parquet.read_table(output)["text"].to_pylist()[: len(texts)] != texts:
            sys.exit("the answers differ, or the job ended before the first turn")
    api, whole = len(texts) / paused, many / (large.seconds - paused - idle.seconds)
    print(f"{hardware()}; the answers are equal")
    print(f"LLM.generate: {api:,.0f} rows/s over {len(texts):,} rows")
    print(
        f"the job, less the {idle.seconds:.1f} s that one of a single row takes: {whole:,.0f} rows/s, {whole / api:.1%}"
    )
    print(f"from its first row to its last: {many / (large.answering_seconds - paused) / api:.1%}")
    peaks = f"{small.peak_bytes / 1e6:.0f} MB for {few:,} rows and {large.peak_bytes / 1e6:.0f} MB for {many:,}"
    print(f"peak memory: {peaks}, {large.peak_bytes / small.peak_bytes:.3f}x")


if __name__ == "__main__":
    main()
