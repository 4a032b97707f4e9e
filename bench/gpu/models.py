"""Times one model on dummy weights: its start, its throughput, the GPU's idle share and the cost of features."""

import argparse
import gc
import json
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import ProfilerActivity, profile

from bench.gpu.peers import transformers_speeds
from bench.gpu.workloads import WORKLOADS, Workload, tokens_per_second
from unmask import LLM
from unmask.cli.bench.machine import describe_machine
from unmask.cli.bench.offline import Offline
from unmask.cli.bench.results import Run, table
from unmask.cli.bench.workload import Item, Load

FEATURES = {
    "logprobs=5": {"logprobs": 5},
    "top_p=0.9": {"temperature": 0.8, "top_p": 0.9},
    "logit_bias": {"logit_bias": {5: 1.0}},
}
GPU_WORK = "kernel", "gpu_memcpy", "gpu_memset"  # the categories in a profiler's trace
SHOWN_KERNELS = 12


def median_run(offline: Offline, items: list[Item], rounds: int) -> Run:
    runs = [offline.run(items, Load()) for _ in range(rounds)]
    return sorted(runs, key=lambda run: tokens_per_second(items, run))[rounds // 2]


def gpu_seconds(offline: Offline, items: list[Item]) -> Counter[str]:
    """By kernel, over one more run. The profiler sees inside CUDA graphs. Without a GPU this is empty."""
    on_gpu = offline.engine.kernels.device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        offline.run(items, Load())
    with TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    seconds: Counter[str] = Counter()
    for event in events:
        if event.get("cat") in GPU_WORK:
            seconds[event["name"][:60]] += event["dur"] / 1e6
    return seconds


def throughput(offline: Offline, workload: Workload) -> dict[int, float]:
    """Prints a table, and returns the tokens per second for each count of requests."""
    loads = [(count, workload.prompt) for count in workload.counts] + [(1, workload.long_prompt)]
    speeds, profiles, rows = {}, {}, []
    for count, prompt in loads:
        items = workload.items(count, prompt)
        run, busy = median_run(offline, items, workload.rounds), gpu_seconds(offline, items)
        speed, idle = tokens_per_second(items, run), f"{1 - busy.total() / run.seconds:.0%}" if busy else "no GPU"
        steps = f"{run.engine.median_step_seconds * 1e3:.2f}", str(run.engine.forwards)
        rows.append([str(count), f"{prompt} + {workload.params.max_tokens}", f"{speed:,.0f}", *steps, idle])
        if prompt == workload.prompt:
            speeds[count] = speed
        if busy and count in (1, workload.counts[-1]):
            profiles[f"{count} x {prompt} tokens"] = busy
    print(table(["requests", "tokens in + out", "tokens/s", "median step, ms", "forwards", "GPU idle"], rows))
    for load, busy in profiles.items():
        rows = [[name, f"{seconds / busy.total():.1%}"] for name, seconds in busy.most_common(SHOWN_KERNELS)]
        print("", table([f"kernels at {load}", "of the GPU's work"], rows), sep="\n")
    return speeds


def feature_costs(offline: Offline, workload: Workload) -> None:
    def seconds(**changes: object) -> float:
        """After short prompts, so that the prefill hides little."""
        items = workload.items(workload.featured, workload.prompt // 4, **changes)
        return median_run(offline, items, workload.rounds).seconds

    plain = seconds()
    rows = [[name, f"{seconds(**changes) / plain:.2f}x"] for name, changes in FEATURES.items()]
    print("", table([f"{workload.featured} requests with", "time over the plain run's"], rows), sep="\n")


def our_speeds(workload: Workload) -> dict[int, float]:
    with TemporaryDirectory() as folder:
        model, started = workload.write_model(Path(folder)), time.perf_counter()
        llm = LLM(model, load_format="dummy", quantization=workload.quantization)
    with llm:
        took, graphs = time.perf_counter() - started, llm.engine.runner.graphs
        print(f"{describe_machine(llm.engine.kernels)}; weights in {workload.quantization or 'the compute type'}")
        print(f"Ready in {took:.1f} s, with {graphs.captures if graphs else 0} graphs.\n")
        offline = Offline(llm.engine)
        offline.run(workload.items(1, workload.prompt), Load())
        speeds = throughput(offline, workload)
        if workload.featured:
            feature_costs(offline, workload)
    return speeds


def measure(workload: Workload) -> None:
    ours = our_speeds(workload)
    if workload.beside_transformers:
        gc.collect()
        torch.cuda.empty_cache()  # the engine's memory, which transformers needs
        print("\n| requests | transformers' tokens/s, unquantized | unmask's speed over that |\n|---|---|---|")
        for count, theirs in transformers_speeds(workload):
            print(f"| {count} | {theirs:,.0f} | {ours[count] / theirs:.1f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    measure(WORKLOADS[args.workload].toy() if args.small else WORKLOADS[args.workload])
