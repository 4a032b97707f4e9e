"""DiffusionGemma's memory: measured on two layers of the real width with dummy weights, worked out for all thirty.

It reads the process's resident memory from /proc, so it needs Linux, and about 7 GB.
"""

import argparse
import ctypes
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from transformers import Gemma4VisionModel  # noqa: F401 - so that importing it does not count as loading

from bench.timing import hardware
from unmask import EngineConfig
from unmask.config.sampling import NEUTRAL
from unmask.engine.worker.head import Head
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.kernels.interface import Kernels
from unmask.kernels.select import select_kernels
from unmask.models.base import Model
from unmask.models.loading.build import load_model, outline
from unmask.models.loading.folder import ModelFolder
from unmask.sampler.batch import OpenBlock, SampleBatch, SampleRequest

T = TypeVar("T")
PUBLISHED = Path(__file__).parents[2] / "tests" / "data" / "diffusion_gemma"  # it declares ModelOpt's NVFP4
META = torch.device("meta")


def resident(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def with_peak(run: Callable[[], T]) -> tuple[T, int]:
    """The result, and the most that resident memory rose by."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    return run(), resident("VmHWM") - before


def weigh(folder: ModelFolder, kernels: Kernels | None = None, context: int | None = None) -> int:
    options = EngineConfig(load_format="dummy", max_model_len=context)
    return outline(folder, options, kernels)[1].nbytes


def head_peak(model: Model, requests: int, canvas: int) -> int:
    """Hidden states and signals are the requests' own, and exist before the step."""
    blocks = [
        OpenBlock(SampleRequest(str(i), NEUTRAL, i, frozenset(), []), 0, 0.8, candidates=list(range(canvas)))
        for i in range(requests)
    ]
    for block in blocks:
        block.wants_expected_embedding, block.expected_embedding = True, torch.ones(canvas, model.hidden_size)
    hidden, batch = torch.randn(canvas, model.hidden_size), SampleBatch(blocks)
    return with_peak(lambda: Head(model, -1, 1, len(batch)).propose(hidden, batch.positions, batch))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--canvas", type=int, default=256)
    args = parser.parse_args()
    print(hardware())

    config = json.loads((PUBLISHED / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    with tempfile.TemporaryDirectory() as path:
        Path(path, "config.json").write_text(json.dumps(config))
        shutil.copy(PUBLISHED / "hf_quant_config.json", path)
        folder = ModelFolder.find(path)
        held, kernels = weigh(folder), select_kernels("cpu", "float32", "cpu")
        model, peak = with_peak(partial(load_model, folder, kernels, EngineConfig(load_format="dummy")))
    print(
        f"two layers, NVFP4 experts: {held / 1e9:.2f} GB held, loading peaks at {peak / 1e9:.2f} GB: {peak / held:.3f}x"
    )
    head_peak(model, 1, 64)  # the backend makes its own scratch buffers once
    for requests in (1, 8):
        peak = head_peak(model, requests, args.canvas)
        print(f"the head, {requests} x {args.canvas} rows: peaks at {peak / 2**20:.1f} MiB")

    full, gpu = ModelFolder.find(str(PUBLISHED)), select_kernels("meta", "bfloat16", "triton")
    budget = KVBudget(load_model(full, gpu, EngineConfig(load_format="dummy")), EngineConfig(page_size=1), "cuda")
    window = model.sliding_window + args.canvas
    sizes = PoolSizes(1, 0), PoolSizes(0, 1), PoolSizes(32_000, window)
    for name, holder, width in (("GPU, bfloat16", gpu, 2), ("CPU, float32", None, 4)):
        whole, short = (weigh(full, holder, context) / 1e9 for context in (None, 8192))
        full_kv, sliding_kv, long = (budget.nbytes(each) * width // 2 for each in sizes)
        print(
            f"thirty layers on a {name}: weights {whole:.1f} GB ({short:.1f} with max_model_len=8192), "
            f"KV {full_kv >> 10} KiB a token and {sliding_kv >> 10} more for the last {window}, "
            f"{long / 1e9:.2f} GB for 32,000 tokens, "
            f"signal {256 * model.hidden_size * width / 2**20:.1f} MiB a request"
        )


if __name__ == "__main__":
    main()
