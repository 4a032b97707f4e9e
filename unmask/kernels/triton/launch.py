"""The one place where kernels start: on a GPU, in the interpreter, or not at all on the meta device."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from unmask.kernels.triton.compiling import compiling_in_parallel, compiling_now
from unmask.kernels.triton.tiles import Target

INTERPRETED: bool = triton.knobs.runtime.interpret
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
OPTIONS = {"enable_fp_fusion": True}  # fused multiply-add, which newer Tritons no longer assume


@dataclass(frozen=True)
class Launcher:
    device: torch.device
    target: Target

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        if self.device.type == "meta" or 0 in grid:
            return
        if INTERPRETED:
            with np.errstate(all="ignore"):  # NumPy would warn of every infinity in a masked lane
                kernel[grid](*args, **OPTIONS, **options)
        else:
            with torch.cuda.device(self.device), compiling_now(kernel.__name__):  # Triton uses the current device
                kernel[grid](*args, **OPTIONS, **options)

    @contextmanager
    def ahead(self) -> Iterator["Launcher"]:
        """Gives a launcher for tensors on the meta device. It compiles each kernel for the current GPU, in parallel."""
        with compiling_in_parallel() as compile:
            yield _Ahead(torch.device("meta"), self.target, compile)


@dataclass(frozen=True)
class _Ahead(Launcher):
    compile: Callable[..., None]
    _seen: set[Hashable] = field(default_factory=set)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        """Every layer repeats the first one's launches, and Triton is slow to see that a variant is under way."""
        kinds = ((arg.dtype, arg.data_ptr() % 16) if isinstance(arg, torch.Tensor) else repr(arg) for arg in args)
        if 0 not in grid and (key := (id(kernel), *kinds, repr(options))) not in self._seen:
            self._seen.add(key)
            self.compile(kernel, *args, **OPTIONS, **options)


def operand_type(dtype: torch.dtype) -> tl.dtype:
    """The type in which tiles are multiplied. The interpreter has no bfloat16 arithmetic."""
    return tl.float32 if INTERPRETED and dtype == torch.bfloat16 else TYPES[dtype]


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Codes as plain bytes, since Triton has no FP8 type before sm_89."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
