"""Times the starts of the demo and of DiffusionGemma in new processes. The second of each finds every cache warm."""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.gpu.workloads import WORKLOADS

START = """
import time
from unmask import LLM
started = time.perf_counter()
LLM({model!r}, **{options!r})
print(time.perf_counter() - started)
"""


def main(small: bool) -> None:
    gemma = WORKLOADS["gemma-nvfp4"].toy() if small else WORKLOADS["gemma-nvfp4"]
    print("| model | start | LLM(...), s | the whole process, s |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        dummy = {"load_format": "dummy", "quantization": gemma.quantization}
        models = {"demo": ("demo", {}), "gemma-nvfp4": (gemma.write_model(Path(folder)), dummy)}
        for name, (model, options) in models.items():
            for start in ("first",) if small else ("first", "second"):
                command, started = (
                    [sys.executable, "-c", START.format(model=model, options=options)],
                    time.perf_counter(),
                )
                engine = float(subprocess.check_output(command).split()[-1])
                print(f"| {name} | {start} | {engine:.1f} | {time.perf_counter() - started:.1f} |")


if __name__ == "__main__":
    main("--small" in sys.argv)
