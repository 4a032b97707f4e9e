"""What a figure was measured on, and how fast that machine can multiply matrices."""

import platform
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch
import torch.nn.functional as F

from unmask.kernels.cpu import CpuKernels
from unmask.kernels.interface import Kernels

PACKAGES = ("unmask", "torch", "triton", "transformers", "numpy")
# Rows, outputs and inputs at which a matmul is limited by arithmetic alone.
CEILING_SHAPES = {"cpu": ((384, 1536, 576), (768, 2048, 768)), "cuda": ((8192, 8192, 8192),)}


@dataclass(frozen=True, slots=True)
class Machine:
    processor: str
    instructions: str
    threads: int
    gpu: str | None
    backend: str | None  # None for a client, which runs no model
    versions: dict[str, str]

    def __str__(self) -> str:
        hardware = self.gpu or f"{self.processor}, {self.instructions}, threads: {self.threads}"
        return f"{hardware}; {self.backend}" if self.backend else hardware


def describe_machine(kernels: Kernels | None = None) -> Machine:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    versions = {"python": platform.python_version()}
    versions |= {name: found.version for name in PACKAGES for found in list(distributions(name=name))[:1]}
    gpu = backend = None
    if kernels:
        build = f" ({kernels.build})" if isinstance(kernels, CpuKernels) else ""
        backend = f"{kernels.name} backend{build}, {str(kernels.dtype).removeprefix('torch.')}"
        if kernels.device.type == "cuda":
            card = torch.cuda.get_device_properties(kernels.device)
            gpu = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
            versions["cuda"] = str(torch.version.cuda)
    return Machine(processor, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), gpu, backend, versions)


def clock(device: torch.device) -> float:
    """The time once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held so far: PyTorch's on a GPU, and all that is resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def matmul_ceilings(kernels: Kernels, rounds: int = 5) -> dict[str, float]:
    """The best FLOP/s of each way to multiply large matrices on this device. The highest is the "ceiling"."""
    best: dict[str, float] = {}
    for rows, outputs, inputs in CEILING_SHAPES[kernels.device.type]:
        x, weight = (torch.randn(size, inputs, dtype=kernels.dtype, device=kernels.device) for size in (rows, outputs))
        matmuls = _matmuls(kernels, x, weight)
        for name, matmul in [*matmuls.items()] * rounds:  # interleaved, so that noise affects them all alike
            matmul()
            started = clock(kernels.device)
            matmul()
            best[name] = max(best.get(name, 0), 2 * rows * outputs * inputs / (clock(kernels.device) - started))
    return best


def _matmuls(kernels: Kernels, x: torch.Tensor, weight: torch.Tensor) -> dict[str, Callable[[], object]]:
    matmuls: dict[str, Callable[[], object]] = {"F.linear": partial(F.linear, x, weight)}
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        matmuls["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")
    if isinstance(kernels, CpuKernels):
        own = kernels.new_weight(tuple(weight.shape), kernels.dtype)
        own.write(0, weight)
        matmuls["unmask"] = partial(kernels.linear, x, own)
    return matmuls
