"""Quantized weights for `quantize_activations`, which tensor cores multiply in their own type."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import Matrix
from unmask.kernels.triton.launch import ceil_div
from unmask.kernels.triton.weights import QuantizedWeight, unsigned_scales

STEP = 128  # bytes of a row's codes that the matmul takes at a time


@dataclass(frozen=True, slots=True)
class NativeFormat:
    capability: int  # the first whose tensor cores multiply it
    codes: torch.dtype
    per_byte: int = 1
    groups: int = 0  # scales for each step
    scales: torch.dtype = torch.float32
    row_scaled: bool = True


NATIVE_FORMATS = {
    "int8": NativeFormat(80, torch.int8),
    "fp8": NativeFormat(89, torch.float8_e4m3fn),
    "fp8_block": NativeFormat(89, torch.float8_e4m3fn, groups=1, row_scaled=False),
    "nvfp4": NativeFormat(100, torch.uint8, per_byte=2, groups=16, scales=torch.float8_e4m3fn),
}


class NativeWeight(QuantizedWeight):
    """Its codes are row-major, as in a checkpoint."""

    def __init__(self, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, format: str) -> None:
        self.shape, self.dtype, self.format, native = shape, dtype, format, NATIVE_FORMATS[format]
        experts, features, columns = (1, *shape)[-3:]
        self.codes = torch.empty(experts, features, columns // native.per_byte, dtype=native.codes, device=device)
        if native.groups:
            steps = ceil_div(self.codes.shape[2], STEP)
            self.group_scales = self.codes.new_empty(experts, steps, features, native.groups, dtype=native.scales)
        if native.row_scaled:
            self.row_scales = self.codes.new_empty(experts, features, dtype=torch.float32)

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        if isinstance(rows, NVFP4Tensor):  # Tensor cores ignore a scale's sign.
            codes, scales = unsigned_scales(rows, self.codes.device)
            scales = F.pad(scales, (0, -scales.shape[1] % 16)).unflatten(1, (-1, 16)).transpose(0, 1)
            self._fill(start, expert, codes, scales.view(torch.float8_e4m3fn), rows.row_scales)
        elif isinstance(rows, BlockFP8Tensor):
            self._fill(start, expert, rows.codes.view(self.codes.dtype), rows.group_scales.T[..., None], None)
        else:
            assert isinstance(rows, Int8Tensor | FP8Tensor)
            self._fill(start, expert, rows.codes.view(self.codes.dtype), None, rows.row_scales)
