"""Quantized weights: what their layouts share, and the *native* layout. packed.py has the other."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import GROUP, NVFP4Tensor
from unmask.kernels.interface import Matrix, Weight
from unmask.kernels.triton.launch import ceil_div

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


class QuantizedWeight(Weight):
    """Its values are code x group scale x row scale, and a format may lack either scale."""

    format: str
    dtype: torch.dtype  # that of the activations
    codes: Tensor  # [experts, ..., out, some columns]
    group_scales: Tensor | None = None  # [experts, blocks of columns, out, ...], so that a tile's are adjacent
    row_scales: Tensor | None = None  # float32 [experts, out]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.group_scales, self.row_scales

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def _fill(self, start: int, expert: int, *pieces: Tensor | None) -> None:
        """Writes a piece of each of `tensors`, from the output row `start` on."""
        for own, piece, axis in zip(self.tensors, pieces, (-2, 1, 0), strict=True):
            if own is not None and piece is not None:
                own[expert].narrow(axis, start, piece.shape[axis]).copy_(piece)


def unsigned_scales(rows: NVFP4Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes and group scales of the same values. A scale's sign, or its being zero, moves into its codes."""
    scales = rows.group_scales.to(device)
    codes, sizes = rows.codes.to(device).unflatten(1, (-1, GROUP // 2)), scales & 0x7F
    return ((codes ^ (scales >> 7)[..., None] * 0x88) * (sizes > 0)[..., None]).flatten(1), sizes


class NativeWeight(QuantizedWeight):
    """For `quantize_activations`: tensor cores multiply its codes, which are row-major as in a checkpoint."""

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
