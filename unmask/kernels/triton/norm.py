"""RMS norm, with or without the residual sum before it."""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import Rows, Weight
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.quantize import format_of, new_rows, pointers, row_width, store_rows


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tuple,
    rows: tl.tensor,
    features: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < features)
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        place = residual + row * residual_stride + column
        total = (values + tl.load(place, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        values = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / features + eps)
    if residual is not None:
        tl.store(place, total, inside)
    values *= scale
    if weight is not None:
        values *= tl.load(weight + column, column < features, 0.0).to(tl.float32)
    store_rows(out, values, row, column, rows, features, FORMAT)


def rms_norm(
    launch: Launcher,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    consumer: Weight | None = None,
) -> Rows:
    """The norm of [rows, features], in the form in which `consumer` multiplies it."""
    rows, features = x.shape
    out = new_rows(consumer, rows, features, x.dtype, x.device)
    tile = launch.target.elementwise(row_width(out))
    strides = x.stride(0), 0 if residual is None else residual.stride(0)
    arguments = x, residual, weight, pointers(out), rows, features, *strides, float(eps), format_of(out)
    launch(_rms_norm, (ceil_div(rows, tile.rows),), *arguments, tile.rows, tile.columns, num_warps=tile.warps)
    return out
