"""Gemma's norms around the residual sum, in one launch after attention and one at the end of a layer."""

import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import BranchNorms, Rows, Weight
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.quantize import format_of, new_rows, pointers, row_width, store_rows


@triton.jit
def _normed(x: tl.tensor, features: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / features + eps)


@triton.jit
def _floats(place: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(place, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "row_scales"])
def _sandwich(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    routed: tl.tensor,
    routed_weight: tl.tensor,
    sum_weight: tl.tensor,
    row_scales: tl.tensor,
    next_weights: tl.tuple,
    outs: tl.tuple,
    rows: tl.tensor,
    features: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    wide = column < features
    inside = (row < rows) & wide
    place = residual + row * residual_stride + column
    total = _floats(place, inside)
    added = _normed(_floats(x + row * x_stride + column, inside), features, eps) * _floats(weight + column, wide)
    if routed is not None:
        second = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for part in tl.static_range(PARTS):
            second += _floats(routed + (row * PARTS + part) * features + column, inside)
        added += _normed(second, features, eps) * _floats(routed_weight + column, wide)
        total += _normed(added, features, eps) * _floats(sum_weight + column, wide)
        total *= _floats(row_scales + row, row < rows)
    else:
        total += added
    stored = total.to(residual.dtype.element_ty)
    normed = _normed(stored.to(tl.float32), features, eps)
    tl.store(place, stored, inside)
    for i in tl.static_range(len(outs)):
        store_rows(outs[i], normed * _floats(next_weights[i] + column, wide), row, column, rows, features, FORMAT)


def sandwich(
    launch: Launcher,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    next_weights: tuple[Tensor, ...],
    eps: float,
    consumers: tuple[Weight | None, ...],
    second: tuple[Tensor, BranchNorms, Tensor] | None = None,
) -> tuple[Rows, ...]:
    """`second` is a second branch as contiguous [rows, parts, features] yet to be summed, its norms and row scales."""
    rows, features = x.shape
    outs = tuple(new_rows(consumer, rows, features, x.dtype, x.device) for consumer in consumers)
    tile = launch.target.elementwise(max(map(row_width, outs)))
    branch = (second[0], second[1].routed, second[1].both, second[2]) if second else (None,) * 4
    launch(
        _sandwich,
        (ceil_div(rows, tile.rows),),
        *(x, residual, weight, *branch, next_weights, tuple(map(pointers, outs))),
        *(rows, features, x.stride(0), residual.stride(0), float(eps)),
        *(second[0].shape[1] if second else 0, format_of(*outs), tile.rows, tile.columns),
        num_warps=tile.warps,
    )
    return outs
