"""The matmul for every kind of weight, over one matrix or over rows routed to a stack of experts.

It computes weight @ x.T. With the weight on the left, tensor cores take its decoded tiles straight from registers, and
a few rows fill a tile as well as many.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import Activation, Weight
from unmask.kernels.triton.epilogue import activate, finish
from unmask.kernels.triton.launch import INTERPRETED, Launcher, ceil_div, operand_type
from unmask.kernels.triton.native import NativeWeight, quantize
from unmask.kernels.triton.packed import PackedWeight
from unmask.kernels.triton.products import decoded_product, native_product
from unmask.kernels.triton.tiles import Target, Tile
from unmask.kernels.triton.weights import QuantizedWeight
from unmask.kernels.weights import plain

BAND = tl.constexpr(8)  # row tiles that run side by side, so that both they and the weight tiles hit in the L2 cache
# Before 3.9, Triton lets the next panel's decoding overwrite registers that a running wgmma still reads
# (triton-lang/triton#9433). Waiting for each dot prevents that, but costs overlap, so it is done only where needed.
WGMMA_RACES = not INTERPRETED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@dataclass(frozen=True, slots=True)
class Routes:
    """Choices (row x k + rank) laid out in tiles, each of which belongs to one expert. Tensors are int32."""

    choices: Tensor  # [tiles, rows of a tile]
    experts: Tensor  # [tiles]
    counts: Tensor  # [tiles] how many of the tile's choices are real, if less than all


@triton.jit(do_not_specialize=["rows", "row_tiles", "fan_out"], do_not_specialize_on_alignment=["topk_weights"])
def _matmul(
    x: tl.tensor,
    x_group_scales: tl.tensor,
    x_row_scales: tl.tensor,
    weight: tl.tensor,
    group_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    fan_out: tl.tensor,
    features: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OPERAND: tl.constexpr,
    RUN: tl.constexpr,
    WAIT: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # A gated tile holds WIDTH gate rows of the weight and then their up rows.
    WIDTH: tl.constexpr = COLUMNS if ACTIVATION is None else COLUMNS // 2
    height = features * (COLUMNS // WIDTH)
    in_band = BAND * ((features + WIDTH - 1) // WIDTH)
    band, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    band_size = tl.minimum(row_tiles - band, BAND)
    row_tile, first_feature = band + place % band_size, place // band_size * WIDTH

    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if choices is None:
        expert = tl.full((), 0, tl.int64)
        real = row < rows
        source = row
    else:
        count = tl.load(counts + row_tile)
        if count <= 0:
            return
        expert = tl.load(experts + row_tile).to(tl.int64)
        real = tl.arange(0, ROWS) < count
        choice = tl.load(choices + row, real, 0)
        row, source = choice.to(tl.int64), (choice // fan_out).to(tl.int64)

    lane = tl.arange(0, COLUMNS)
    line = tl.minimum(first_feature + lane % WIDTH, features - 1) + lane // WIDTH * features  # repeats past the edge
    tile = expert, height, line, source, real
    if x.dtype.element_ty.primitive_bitwidth == 8:
        total = native_product(x, x_group_scales, weight, group_scales, tile, depth, FORMAT, STAGES)
    else:
        total = decoded_product(x, weight, group_scales, tile, depth, x_stride, FORMAT, OPERAND, RUN, WAIT)

    if x_row_scales is not None:
        total *= tl.load(x_row_scales + source, real, 0.0)[None, :]
    if row_scales is not None:
        total *= tl.load(row_scales + expert * height + line)[:, None]
    if bias is not None:
        total += tl.load(bias + line).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        gate, up = total.reshape(2, WIDTH, ROWS).permute(1, 2, 0).split()
        total = activate(gate, ACTIVATION) * up
    if topk_weights is not None:
        total *= tl.load(topk_weights + row, real, 0.0)[None, :]
    part, parts = tl.program_id(1), tl.num_programs(1)
    feature = first_feature + tl.arange(0, WIDTH)[:, None]
    tl.store(out + (row[None, :] * parts + part) * features + feature, total, (feature < features) & real[None, :])


def tile_for(target: Target, rows: int, dtype: torch.dtype, weight: Weight) -> Tile:
    if isinstance(weight, NativeWeight):
        return target.native_matmul(rows, weight.format)
    return target.matmul(rows, dtype, isinstance(weight, PackedWeight))


def multiply(
    launch: Launcher,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    tile: Tile,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    routes: Routes | None = None,
    topk_weights: Tensor | None = None,
) -> None:
    """Fills contiguous `out`, [rows, parts, features], where each part covers a share of the input features.

    With `routes`, `out` has a row per choice, and `x` has a row per choice or, without `topk_weights`, one for every k.
    """
    rows, parts, features = out.shape
    format = weight.format if isinstance(weight, QuantizedWeight) else None
    matrix = weight.tensors if isinstance(weight, QuantizedWeight) else (plain(weight), None, None)
    inputs: tuple[Tensor, Tensor | None, Tensor | None] = x, None, None
    if isinstance(weight, NativeWeight):
        inputs, topk_weights = quantize(launch, x, weight.format, topk_weights), None
    routing = (None, None, None) if routes is None else (routes.choices, routes.experts, routes.counts)
    row_tiles = ceil_div(rows, tile.rows) if routes is None else len(routes.counts)
    grid = row_tiles * ceil_div(weight.shape[-2], tile.columns), parts
    sizes = rows, row_tiles, rows // max(len(x), 1), features, inputs[0].shape[1], inputs[0].stride(0)
    wait = WGMMA_RACES and launch.target.capability == 90 and isinstance(weight, PackedWeight) and x.itemsize == 2
    constants = format, activation, operand_type(x.dtype), launch.target.run, wait, tile.stages, tile.rows, tile.columns
    arguments = *inputs, *matrix, bias, *routing, topk_weights, out, *sizes, *constants
    launch(_matmul, grid, *arguments, num_warps=tile.warps, num_stages=tile.stages)


def linear(
    launch: Launcher,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """Writes x @ weight.T to contiguous `out`, with a bias or gated. Too few tiles also split the input features."""
    rows, (features, depth) = len(x), weight.shape

    def splits_with(tile: Tile) -> int:
        """A part writes a float32 tile, which must stay small beside what it reads. No loop's step is over 256."""
        programs = ceil_div(rows, tile.rows) * ceil_div(features, tile.columns)
        return launch.target.splits(tile, programs, most=depth // max(256, 8 * tile.rows))

    tile = tile_for(launch.target, rows, x.dtype, weight)
    if tile.rows > 128 and not isinstance(weight, NativeWeight) and (out.itemsize == 4 or splits_with(tile) > 1):
        tile = replace(tile, rows=128)  # a taller one spills registers when it both decodes and writes float32
    if (splits := splits_with(tile)) == 1:
        multiply(launch, x, weight, out[:, None], tile, bias=bias, activation=activation)
    else:
        parts = x.new_empty(rows, splits, features, dtype=torch.float32)
        multiply(launch, x, weight, parts, tile)
        finish(launch, parts, out, bias, activation)
