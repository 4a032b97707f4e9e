"""Compiles Triton kernels for a GPU that need not be present, and reports what each one uses.

It needs a process in which TRITON_INTERPRET is not set.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.gpu.sass import prefetch_depth, wgmma_hazards
from unmask.kernels.triton import TritonKernels
from unmask.kernels.triton.launch import OPTIONS
from unmask.kernels.triton.tiles import Target


@dataclass(frozen=True)
class CompiledKernel:
    case: str
    kernel: str
    binary: str  # equal for launches that share a compilation
    shared: int
    tensor_memory: int  # columns, on sm_100
    registers: int
    spilled: int  # bytes of stack
    multiplies: list[str]  # the kinds of tensor-core instruction
    instructions: list[str]  # their full names, which give the operands' types
    hazards: list[str]  # writes to registers that a running wgmma still reads
    prefetch: float | None  # loop iterations whose tiles load while the tensor cores work, if it was scanned
    constants: dict[str, str]  # which tell a kernel's variants apart


@dataclass
class Compiler:
    """Stands in for both Triton's driver and the backend's launcher. Each launch adds its binary to `launched`."""

    target: Target
    launched: list[Any] = field(default_factory=list)
    device = torch.device("meta")

    def kernels(self, dtype: torch.dtype) -> TritonKernels:
        """A backend on the meta device whose launches come here."""
        kernels = TritonKernels(torch.device("meta"), dtype)
        kernels.launch = self
        return kernels

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.target.capability, 32)

    def get_current_device(self) -> int:
        return self.target.capability  # Triton keeps its binaries by device, so one process can serve several targets.

    def get_current_stream(self, device: int) -> int:
        return 0

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        triton.runtime.driver.set_active(self)
        self.launched.append(kernel.warmup(*args, grid=grid, **OPTIONS, **options))


def cuobjdump(compiled: Any, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def report(case: str, compiled: Any) -> CompiledKernel:
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(compiled, "-res-usage")).groups())
    found = set(re.findall(r"\b((mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.[\w.:]+)", compiled.asm["ptx"]))
    multiplies, instructions = sorted({kind for _, kind in found}), sorted(name for name, _ in found)
    memory = compiled.metadata.shared, compiled.metadata.tmem_size or 0
    scanned = "wgmma.mma_async" in multiplies or compiled.name == "_attend"  # Disassembling is as slow as compiling.
    sass = cuobjdump(compiled, "-sass") if scanned else ""
    scans = wgmma_hazards(sass), prefetch_depth(sass) if scanned else None
    names = compiled.src.fn.arg_names
    constants = {names[path[0]]: str(value) for path, value in compiled.src.constants.items() if value is not None}
    uses = *memory, registers, stack, multiplies, instructions
    return CompiledKernel(case, compiled.name, compiled.hash, *uses, *scans, constants)
