"""Times each feature through each interface, over the plain Python call with the same model and input.

The inputs are one short request, many of them, and one long request. The models are tiny, so that the work around the
model shows. Everything runs on one thread, and no prompt is sent twice. Starts are timed apart, as whole processes.
"""

import argparse
import random
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bench.interfaces.drivers import KINDS, Drivers, offers
from bench.interfaces.features import FEATURES, MODELS, Feature, Size, random_text, sizes
from bench.serving.common import served
from bench.timing import hardware


def time_starts() -> None:
    """From a new process to `demo`'s answer to one prompt and the exit, or to a server that is ready."""
    with TemporaryDirectory() as folder:
        (rows := Path(folder, "in.txt")).write_text("sort 2 1\n")
        processes = {
            "import torch": ["-c", "import torch"],
            "unmask --help": ["-m", "unmask", "--help"],
            "python": ["-c", "import unmask; unmask.LLM('demo').generate('sort 2 1')"],
            "command": ["-m", "unmask", "generate", "sort 2 1"],
            "batch": ["-m", "unmask", "batch", f"--input={rows}", f"--output={folder}/out.jsonl"],
        }
        for name, arguments in processes.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            print(f"start of {name}: {time.perf_counter() - start:.2f} s", flush=True)
    start = time.perf_counter()
    with served("demo"):
        print(f"start of server: {time.perf_counter() - start:.2f} s")


def time_features(features: Sequence[Feature], interfaces: Sequence[str], scale: float, cpu_time: bool) -> None:
    rng, inputs = random.Random(0), sizes(scale)
    plain: dict[str, list[float]] = {}
    with ExitStack() as stack:
        drivers = {name: stack.enter_context(Drivers(model, cpu_time)) for name, model in MODELS.items()}

        def seconds(feature: Feature, interface: str, size: Size, rounds: int) -> float:
            def requests() -> list[dict[str, object]]:
                return [feature.request(random_text(rng, size.prompt), size) for _ in range(size.requests)]

            return min(getattr(drivers[feature.model], interface)(feature.kind, requests()) for _ in range(rounds))

        def cell(feature: Feature, interface: str, rounds: int = 1) -> list[float]:
            """The small input comes first and runs twice more, which warms the interface up."""
            return [seconds(feature, interface, size, rounds + 2 * (name == "small")) for name, size in inputs.items()]

        print(f"\nEach cell: {' / '.join(inputs)}\n\n| feature | {' | '.join(interfaces)} |")
        print("|---" * (len(interfaces) + 1) + "|")
        for feature in features:
            if (base := feature.base or feature.model) not in plain:
                plain[base] = cell(Feature("plain", model=base), "python", rounds=2)
            cells = [
                " / ".join(f"{own / usual:.1f}" for own, usual in zip(cell(feature, each), plain[base], strict=True))
                if offers(each, feature)
                else ""
                for each in interfaces
            ]
            print(f"| {feature.name} | {' | '.join(cells)} |", flush=True)
    print()
    for name, times in plain.items():
        print(f"The plain Python call on {name}: {' / '.join(f'{1000 * each:.1f}' for each in times)} ms")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression for features' names, or `start`")
    parser.add_argument("--interfaces", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large inputs, to show what grows fast")
    parser.add_argument("--cpu-time", action="store_true", help="time features by CPU time, on a busy Linux machine")
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    print(hardware())
    if re.search(args.filter, "start"):
        time_starts()
    if features := [feature for feature in FEATURES if re.search(args.filter, feature.name)]:
        time_features(features, args.interfaces, args.scale, args.cpu_time)


if __name__ == "__main__":
    main()
