"""Timing and a description of the hardware, shared by the benchmarks."""

import platform
import time
from collections.abc import Callable
from pathlib import Path

import torch


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def best_seconds(*runs: Callable[[], object], rounds: int = 5, seconds: float = 0.05) -> list[float]:
    """The shortest time of each run. They take turns of at least `seconds`, so that a slow spell touches them all."""
    best = [float("inf")] * len(runs)
    for _ in range(rounds):
        for index, run in enumerate(runs):
            turn_ends = time.perf_counter() + seconds
            while (start := time.perf_counter()) < turn_ends:
                run()
                best[index] = min(best[index], time.perf_counter() - start)
    return best
