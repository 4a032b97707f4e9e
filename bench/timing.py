"""Timing, a description of the hardware and a command line, shared by the benchmarks."""

import argparse
import inspect
import time
from collections.abc import Callable

from unmask.cli.bench.machine import describe_machine


def hardware() -> str:
    machine = describe_machine()
    return f"{machine}; torch {machine.versions['torch']}"


def run_named(
    parser: argparse.ArgumentParser, arguments: list[str] | None, *parts: Callable[[argparse.Namespace], None]
) -> argparse.Namespace:
    """Runs the parts that the command line names, each under its name and docstring. Returns the arguments."""
    named = {part.__name__: part for part in parts}
    parser.add_argument("names", nargs="*", metavar="|".join(named), help="by default all")
    args = parser.parse_args(arguments)
    if unknown := set(args.names) - named.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    print(hardware())
    for name in args.names or named:
        print(f"\n## {name}\n\n{inspect.getdoc(named[name])}\n", flush=True)
        named[name](args)
    return args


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
