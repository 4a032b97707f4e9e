"""Remembers on disk that the kernels passed their check, for as long as nothing changes that the verdict rests on."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import torch
import triton
import xxhash

from unmask.config.engine import EngineConfig
from unmask.engine.worker.kv_pools import KVBudget
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.tables import cache_folder, source_digest
from unmask.models.loading.build import LoadOptions, outline
from unmask.models.loading.folder import ModelFolder

VERSION = 1  # of the records' format
MAPPED_FILES = Path("/proc/self/maps")
COMPILER_VARIABLES = "TRITON_", "LLVM_", "DISABLE_", "PTXAS_", "CUBLAS", "NVIDIA_TF32"  # prefixes of their names


class CheckRecord:
    """A file that describes one check, and exists only if that passed. Any other content counts as no file."""

    def __init__(self, folder: ModelFolder, kernels: TritonKernels, options: LoadOptions, config: EngineConfig) -> None:
        facts = {"version": VERSION} | _machine(kernels) | _workload(folder, kernels, options, config)
        self._content = json.dumps(facts, indent=1, default=str).encode()
        self._path = cache_folder() / "checks" / f"{xxhash.xxh3_128_hexdigest(self._content)}.json"

    @property
    def passed(self) -> bool:
        try:
            return self._path.read_bytes() == self._content
        except OSError:
            return False

    def write(self) -> None:
        """Where the cache cannot be written, every start repeats the check."""
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(self._content)


def _machine(kernels: TritonKernels) -> dict[str, object]:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(COMPILER_VARIABLES))
    return {
        "chip and tuned tiles": repr(kernels.launch.target),
        # The name of the driver's library holds its version, which PyTorch does not tell.
        "driver": sorted(set(re.findall(r"/\S*/libcuda\.so\S*", MAPPED_FILES.read_text(errors="replace")))),
        "torch": [torch.__version__, torch.version.cuda, torch.backends.cuda.matmul.fp32_precision],
        "triton": triton.__version__,
        "variables": xxhash.xxh3_64_hexdigest(ascii(variables).encode()),  # hashed, since one might hold a secret
        "source": source_digest(Path(__file__).parents[2]),  # the models and the check itself bear on the verdict too
    }


def _workload(
    folder: ModelFolder, kernels: TritonKernels, options: LoadOptions, config: EngineConfig
) -> dict[str, object]:
    """Only building the model tells how a checkpoint's weights are stored, and what a shard or an adapter changes."""
    model, load = outline(folder, options, kernels)
    budget = KVBudget(model, config, kernels.device.type)
    return {
        "backend": {name: value for name, value in vars(kernels).items() if name not in ("device", "launch")},
        "config": xxhash.xxh3_64_hexdigest(json.dumps(folder.config, sort_keys=True).encode()),
        "weights": sorted({f"{each.shape} {each.storage}" for each in load.weights}),
        "kv": sorted(set(zip(model.kv_shapes, model.kv_windows, strict=True))),
        "limits": [budget.max_rows, budget.max_requests, model.context, config.page_size],
    }
