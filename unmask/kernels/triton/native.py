"""Products in the weights' own type, for `quantize_activations`: the weights' layout, and the rounding of the inputs.

Inputs take the format of the weight that they meet. All their scales come from their own row.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import Matrix
from unmask.kernels.triton.launch import Launcher, as_stored, ceil_div
from unmask.kernels.triton.minifloat import decode_e4m3, encode_e2m1, encode_e4m3
from unmask.kernels.triton.weights import QuantizedWeight, unsigned_scales

STEP = 128  # bytes of a row's codes that the matmul takes at a time
TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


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

    def __init__(self, shape: tuple[int, ...], device: torch.device, format: str) -> None:
        self.shape, self.format, native = shape, format, NATIVE_FORMATS[format]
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


@triton.jit
def _scale(values: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """What maps the largest magnitude along the last axis to TOP. It is infinite after a NaN, which no code holds."""
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    return tl.maximum(tl.max(sizes, -1, keep_dims=True) / TOP, TINY)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["factors"])
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    group_scales: tl.tensor,
    row_scales: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    groups: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + row * x_stride + column, (row < rows) & (column < depth), 0.0).to(tl.float32)
    factor = 1.0 if factors is None else tl.load(factors + row, row < rows, 0.0)
    if row_scales is not None:
        row_scale = _scale(values, 127.0 if FORMAT == "int8" else 448.0 if FORMAT == "fp8" else 6 * 448.0)
        tl.store(row_scales + row, row_scale * factor, row < rows)
        values /= row_scale
    if group_scales is not None:
        GROUP: tl.constexpr = 16 if FORMAT == "nvfp4" else 128
        grouped = values.reshape(ROWS, COLUMNS // GROUP, GROUP)
        if FORMAT == "nvfp4":
            stored = tl.maximum(encode_e4m3(_scale(grouped, 6.0)), 1).to(tl.uint8)
            grouped /= decode_e4m3(stored).to(tl.float32)
        else:
            stored = _scale(grouped, 448.0)
            grouped /= stored
        values, group = grouped.reshape(ROWS, COLUMNS), tl.arange(0, COLUMNS // GROUP)[None, :]
        stored = stored.reshape(ROWS, COLUMNS // GROUP)
        if row_scales is None:
            stored *= factor
        tl.store(group_scales + row * groups + group, stored, (row < rows) & (group < groups))

    if FORMAT == "nvfp4":
        low, high = encode_e2m1(values).reshape(ROWS, COLUMNS // 2, 2).split()
        result, column, depth = low | high << 4, tl.arange(0, COLUMNS // 2)[None, :], depth // 2
    elif FORMAT == "int8":  # Adding 1.5 x 2 ** 23 leaves the nearest integer in the low bits.
        result = (values + 12582912.0).to(tl.int32, bitcast=True).to(tl.uint8)
    else:
        result = encode_e4m3(values)
    tl.store(codes + row * depth + column, result, (row < rows) & (column < depth))


def quantize(
    launch: Launcher, x: Tensor, format: str, factors: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes, group scales [rows, steps x groups] and row scales of x, with each row times its factor.

    The matmul would run out of registers on sm_100 if it had to load both a scale and a factor for each row.
    """
    (rows, depth), native = x.shape, NATIVE_FORMATS[format]
    codes = x.new_empty(rows, depth // native.per_byte, dtype=native.codes)
    steps = ceil_div(codes.shape[1], STEP)
    group_scales = x.new_empty(rows, steps * native.groups, dtype=native.scales) if native.groups else None
    row_scales = x.new_empty(rows, dtype=torch.float32) if native.row_scaled else None
    tile = launch.target.elementwise(steps * STEP * native.per_byte)
    outputs = as_stored(codes), None if group_scales is None else as_stored(group_scales)
    arguments = x, *outputs, row_scales, factors, rows, depth, steps * native.groups, x.stride(0), format
    launch(_quantize, (ceil_div(rows, tile.rows),), *arguments, tile.rows, tile.columns, num_warps=tile.warps)
    return codes, group_scales, row_scales
