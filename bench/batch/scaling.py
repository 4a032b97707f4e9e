"""A job from 200 shards to Parquet: its speed against `LLM.generate`, and how its memory grows with its input."""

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

SHARDS = 200
TURN_ROWS = 4000
MOST_TURNS = 25  # of `LLM.generate`, spread over the job's rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, nargs=2, default=(10_000, 20_000), help="Below 100,000, the KV pool is still filling."
    )
    parser.add_argument("--max-tokens", type=int, default=1, help="With 1, the job's own work weighs the most.")
    given = parser.parse_args()
    (few, many), flags = given.rows, ("--max-tokens", given.max_tokens)
    prompts, llm, params = demo_prompts(many), LLM("demo"), SamplingParams(max_tokens=given.max_tokens)
    llm.generate(prompts[:TURN_ROWS], params, use_tqdm=False)
    gc.freeze()  # as the job does, or the baseline would be the slower for a reason that is easy to remove
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:

        def files(rows: int) -> tuple[Path, Path]:
            shards = write_shards(Path(folder, str(rows)), prompts[:rows], min(rows, SHARDS))
            return shards, Path(folder, f"{rows}.parquet")

        idle, small = run_command(*files(1), *flags), run_command(*files(few), *flags)
        input, output = files(many)
        job, texts = thread.submit(run_command, input, output, *flags), {}
        generating, generating_cpu, paused = 0.0, 0.0, 0.0
        stride, job_turn = max(TURN_ROWS, many // MOST_TURNS), idle.seconds
        for first in range(0, many, stride):  # the two take turns, so that a slow spell touches both
            wait([job], job_turn)
            running = [child for child in psutil.Process().children() if "batch" in child.cmdline()]
            for process in running:
                process.suspend()
            started, started_cpu = time.perf_counter(), time.process_time()
            try:
                outputs = llm.generate(prompts[first : first + TURN_ROWS], params, use_tqdm=False)
                texts |= enumerate((each.outputs[0].text for each in outputs), first)
                del outputs  # freeing them is work that the job does too
            finally:
                seconds, cpu = time.perf_counter() - started, time.process_time() - started_cpu
                for process in running:
                    process.resume()
            generating, generating_cpu = generating + seconds, generating_cpu + cpu
            paused, job_turn = paused + seconds * len(running), seconds * stride / TURN_ROWS
        large = job.result()
        written = parquet.read_table(output)["text"].to_pylist()
        if len(written) != many or any(written[row] != text for row, text in texts.items()):
            sys.exit("the answers differ")
    api, whole = len(texts) / generating, many / (large.seconds - paused - idle.seconds)
    api_cpu, job_cpu = generating_cpu / len(texts), (large.cpu_seconds - idle.cpu_seconds) / many
    print(f"{hardware()}; the answers are equal")
    print(f"LLM.generate, on {len(texts):,} of the rows in calls of {TURN_ROWS:,}: {api:,.0f} rows/s")
    print(f"the job, less its {idle.seconds:.1f} s of start-up: {whole:,.0f} rows/s, {whole / api:.1%}")
    print(f"with its start-up: {many / (large.seconds - paused) / api:.1%}")
    print(f"CPU time for a row: {api_cpu * 1e6:.0f} and {job_cpu * 1e6:.0f} microseconds, {api_cpu / job_cpu:.1%}")
    peaks = f"{small.peak_bytes / 1e6:.0f} MB for {few:,} rows and {large.peak_bytes / 1e6:.0f} MB for {many:,}"
    print(f"peak memory: {peaks}, {large.peak_bytes / small.peak_bytes:.3f}x")


if __name__ == "__main__":
    main()
