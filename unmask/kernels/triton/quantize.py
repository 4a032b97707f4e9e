"""Rounds a product's inputs to its weight's format, for `quantize_activations`. Every scale comes from its own row.

A kernel that computes whole rows, such as a norm, stores them with `store_rows`, so that they are rounded in the same
launch. Attention and the experts' gate compute a row in pieces, so `quantize` rounds their results afterwards.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.formats import FORMATS
from unmask.kernels.formats.base import QuantizedTensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import Matrix, Weight
from unmask.kernels.triton.launch import INTERPRETED, Launcher, ceil_div
from unmask.kernels.triton.minifloat import decode_e4m3, encode_e2m1, encode_e4m3
from unmask.kernels.triton.weights import NATIVE_FORMATS, NativeWeight

TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
CASTS_TO_FP8 = tl.constexpr(not INTERPRETED)  # The interpreter's cast does not round to the nearest value.


def new_rows(consumer: Weight | None, rows: int, depth: int, dtype: torch.dtype, device: torch.device) -> Matrix:
    """Room for the inputs of `consumer`: in its format if it multiplies quantized inputs, and otherwise in `dtype`."""
    if not isinstance(consumer, NativeWeight):
        return torch.empty(rows, depth, dtype=dtype, device=device)
    out = FORMATS[consumer.format].empty((rows, depth), device)
    if isinstance(out, NVFP4Tensor):  # The matmul reads a row's scales 16 at a time, so there is room for whole reads.
        return replace(out, group_scales=out.codes.new_empty(rows, ceil_div(depth, 256) * 16)[:, : depth // 16])
    return out


def pointers(rows: Matrix) -> tuple[Tensor, ...]:
    """Rows as `store_rows` takes them: their values, or their codes and then their scales."""
    return (rows,) if isinstance(rows, Tensor) else tuple(rows.tensors)


def format_of(*rows: Matrix) -> str | None:
    """The format of those rows that are quantized, if any are. The weights of a model's layers share one."""
    formats = {each.name for each in rows if not isinstance(each, Tensor)}
    assert len(formats) <= 1
    return next(iter(formats), None)


def operands(rows: QuantizedTensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Their codes, group scales and row scales, in the types that tensor cores take."""
    native, (codes, *scales) = NATIVE_FORMATS[rows.name], rows.tensors
    group_scales = scales[0].view(native.scales) if native.groups else None
    return codes.view(native.codes), group_scales, scales[-1] if native.row_scaled else None


def row_width(rows: Matrix) -> int:
    """The fewest columns that a program needs for `store_rows`: the row, filled out to whole groups of scales."""
    return rows.shape[-1] if isinstance(rows, Tensor) else max(rows.shape[-1], 256)


@triton.jit
def _scale(values: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """What maps the largest magnitude along the last axis to TOP. It is infinite after a NaN, which no code holds."""
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    return tl.maximum(tl.max(sizes, -1, keep_dims=True) / TOP, TINY)


@triton.jit
def _fp8(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True) if CASTS_TO_FP8 else encode_e4m3(values)


@triton.jit
def store_rows(
    out: tl.tuple,
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    FORMAT: tl.constexpr,
    factor: float = 1.0,
) -> None:
    """Stores float32 `values` to the `pointers` of contiguous rows. `factor` multiplies the scales of quantized ones.

    For quantized rows, `values` must hold whole rows, and zeros past their ends.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    if len(out) == 1:
        result = values
    elif FORMAT == "int8" or FORMAT == "fp8":
        scale = _scale(values, 127.0 if FORMAT == "int8" else 448.0)
        tl.store(out[1] + row, scale * factor, row < rows)
        if FORMAT == "int8":  # Adding 1.5 x 2 ** 23 leaves the nearest integer in the low bits.
            result = (values / scale + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            result = _fp8(values / scale)
    elif FORMAT == "fp8_block":
        grouped = values.reshape(ROWS, COLUMNS // 128, 128)
        scales, groups, group = _scale(grouped, 448.0), tl.cdiv(depth, 128), tl.arange(0, COLUMNS // 128)[None, :]
        stored = scales.reshape(ROWS, COLUMNS // 128) * factor
        tl.store(out[1] + row * groups + group, stored, (row < rows) & (group < groups))
        result = _fp8((grouped / scales).reshape(ROWS, COLUMNS))
    else:
        scale = _scale(values, 6 * 448.0)
        tl.store(out[2] + row, scale * factor, row < rows)
        grouped = (values / scale).reshape(ROWS, COLUMNS // 16, 16)
        scales = tl.maximum(encode_e4m3(_scale(grouped, 6.0)), 1).to(tl.uint8)
        groups, group = tl.cdiv(depth, 256) * 16, tl.arange(0, COLUMNS // 16)[None, :]
        tl.store(out[1] + row * groups + group, scales.reshape(ROWS, COLUMNS // 16), (row < rows) & (group < groups))
        low, high = encode_e2m1(grouped / decode_e4m3(scales).to(tl.float32)).reshape(ROWS, COLUMNS // 2, 2).split()
        result, column, depth = low | high << 4, tl.arange(0, COLUMNS // 2)[None, :], depth // 2
    tl.store(out[0] + row * depth + column, result, (row < rows) & (column < depth))


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["factors"])
def _quantize(
    x: tl.tensor,
    out: tl.tuple,
    factors: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + row * x_stride + column, (row < rows) & (column < depth), 0.0).to(tl.float32)
    factor = 1.0 if factors is None else tl.load(factors + row, row < rows, 0.0)
    store_rows(out, values, row, column, rows, depth, FORMAT, factor)


def quantize(launch: Launcher, x: Tensor, consumer: NativeWeight, factors: Tensor | None = None) -> Matrix:
    """x in the format of `consumer`, with each row times its factor.

    The matmul would run out of registers on sm_100 if it had to load both a scale and a factor for each row.
    """
    rows, depth = x.shape
    out = new_rows(consumer, rows, depth, x.dtype, x.device)
    tile = launch.target.elementwise(row_width(out))
    arguments = x, pointers(out), factors, rows, depth, x.stride(0), consumer.format, tile.rows, tile.columns
    launch(_quantize, (ceil_div(rows, tile.rows),), *arguments, num_warps=tile.warps)
    return out
