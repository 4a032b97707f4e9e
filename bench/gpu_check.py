"""Tests and measures all that needs a GPU: `python -m bench.gpu_check [PART ...]`.

It runs from a checkout, with no network and no CPU library. Each part is a process with a time limit, so a crash, a
hang or a CUDA fault in one leaves the others to run. `--small` runs toy sizes on whatever device there is.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.gpu.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
GRACE = 5  # seconds for an interrupted part to say how far it got


@dataclass(frozen=True)
class Part:
    arguments: tuple[str, ...]  # for Python
    seconds: float


PARTS = {
    "tests": Part(("-m", "bench.gpu.tests"), 400),
    "kernels": Part(("-m", "bench.gpu.kernels"), 300),
    **{name: Part(("-m", "bench.gpu.models", name), 400) for name in WORKLOADS},
    "starts": Part(("-m", "bench.gpu.starts"), 300),
    "served": Part(("-m", "bench.gpu.served"), 200),
}


def run_part(part: Part, small: bool) -> str:
    """Its output goes straight to ours. Returns "ok" or what went wrong."""
    command = [sys.executable, "-u", *part.arguments, *["--small"] * small]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(part.seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            return f"FAILED: stopped at its limit of {part.seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED: exit status {status}" if status else "ok"


def run_parts(parts: dict[str, Part], small: bool) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the parts
    verdicts = {}
    for name, part in parts.items():
        print(f"\n## {name}\n", flush=True)
        started = time.perf_counter()
        verdicts[name] = run_part(part, small), time.perf_counter() - started
    print("\n## Summary\n", *(f"{name}: {word} ({took:.0f} s)" for name, (word, took) in verdicts.items()), sep="\n")
    return int(any(word != "ok" for word, _ in verdicts.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), help="by default all")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    if not args.small and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --small runs on the CPU")
    return run_parts({name: PARTS[name] for name in args.parts or PARTS}, args.small)


if __name__ == "__main__":
    raise SystemExit(main())
