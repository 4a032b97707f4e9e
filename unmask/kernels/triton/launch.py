"""The one place where kernels start: on a GPU, in the interpreter, or not at all on the meta device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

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
        # Triton launches on the current device. Its interpreter's NumPy would warn of every infinity in a masked lane.
        with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(self.device):
            kernel[grid](*args, **OPTIONS, **options)


def operand_type(dtype: torch.dtype) -> tl.dtype:
    """The type in which tiles are multiplied. The interpreter has no bfloat16 arithmetic."""
    return tl.float32 if INTERPRETED and dtype == torch.bfloat16 else TYPES[dtype]


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """Codes as plain bytes, since Triton has no FP8 type before sm_89."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
