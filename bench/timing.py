"""Timing and a description of the hardware, shared by the benchmarks."""

import time
from collections.abc import Callable

from unmask.cli.bench.machine import describe_machine


def hardware() -> str:
    machine = describe_machine()
    return f"{machine}; torch {machine.versions['torch']}"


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
