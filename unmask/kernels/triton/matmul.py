"""The matmul for every kind of weight, over one matrix or over rows routed to a stack of experts.

It computes weight @ x.T. With the weight on the left, tensor cores take its decoded tiles straight from registers, and
a few rows fill a tile as well as many. A weight's shape is a constant of the kernel, which so needs no mask along the
depth and little arithmetic for its addresses.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.formats.fp8 import FP8Tensor
from unmask.kernels.interface import Activation, Matrix, Rows, Weight
from unmask.kernels.reference import plain
from unmask.kernels.triton.epilogue import WIDEST_QUANTIZED, activate, finish
from unmask.kernels.triton.launch import INTERPRETED, Launcher, ceil_div, operand_type
from unmask.kernels.triton.packed import PackedWeight, unpack
from unmask.kernels.triton.products import decoded_product, native_product
from unmask.kernels.triton.quantize import new_rows, operands, quantize
from unmask.kernels.triton.tables import Problem, Tile, type_name
from unmask.kernels.triton.tiles import Target
from unmask.kernels.triton.weights import NativeWeight, QuantizedWeight

BAND = tl.constexpr(8)  # row tiles that run side by side, so that both they and the weight tiles hit in the L2 cache
# Before 3.9, Triton lets the next panel's decoding overwrite registers that a running wgmma still reads
# (triton-lang/triton#9433). Waiting for each dot prevents that, but costs overlap, so it is done only where needed.
WGMMA_RACES = not INTERPRETED and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@dataclass(frozen=True, slots=True)
class Routes:
    """Choices (row x k + rank) laid out in tiles, each of which belongs to one expert. Tensors are int32."""

    choices: Tensor  # [tiles, rows of a tile]
    experts: Tensor  # [tiles]
    counts: Tensor  # [tiles] how many of the tile's choices are real, if less than all. Tiles with none come last


@triton.jit(do_not_specialize=["rows", "row_tiles"], do_not_specialize_on_alignment=["topk_weights"])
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
    x_stride: tl.tensor,
    FAN_OUT: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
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
    HEIGHT: tl.constexpr = FEATURES * (COLUMNS // WIDTH)
    ACROSS: tl.constexpr = (FEATURES + WIDTH - 1) // WIDTH
    if choices is None:
        band, in_band = tl.program_id(0) // (BAND * ACROSS) * BAND, tl.program_id(0) % (BAND * ACROSS)
        band_size = tl.minimum(row_tiles - band, BAND)
        first_feature, expert = in_band // band_size * WIDTH, tl.full((), 0, tl.int64)
        row = (band + in_band % band_size).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        real, source = row < rows, row
    else:
        row_tile, first_feature = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * WIDTH
        count = tl.load(counts + row_tile)
        if count <= 0:
            return
        expert = tl.load(experts + row_tile).to(tl.int64)
        real = tl.arange(0, ROWS) < count
        choice = tl.load(choices + row_tile * ROWS + tl.arange(0, ROWS), real, 0)
        row, source = choice.to(tl.int64), (choice // FAN_OUT).to(tl.int64)

    lane = tl.arange(0, COLUMNS)
    line = first_feature + lane % WIDTH
    if FEATURES % WIDTH:  # Lanes past the edge repeat the last row.
        line = tl.minimum(line, FEATURES - 1)
    line += lane // WIDTH * FEATURES
    place = expert, line, source, real
    if x.dtype.element_ty.primitive_bitwidth == 8:
        total = native_product(x, x_group_scales, weight, group_scales, place, HEIGHT, DEPTH, FORMAT, STAGES)
    else:
        total = decoded_product(x, weight, group_scales, place, x_stride, HEIGHT, DEPTH, FORMAT, OPERAND, RUN, WAIT)

    if x_row_scales is not None:
        total *= tl.load(x_row_scales + source, real, 0.0)[None, :]
    if row_scales is not None:
        total *= tl.load(row_scales + expert * HEIGHT + line)[:, None]
    if bias is not None:
        total += tl.load(bias + line).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        gate, up = total.reshape(2, WIDTH, ROWS).permute(1, 2, 0).split()
        total = activate(gate, ACTIVATION) * up
    if topk_weights is not None:
        total *= tl.load(topk_weights + row, real, 0.0)[None, :]
    row = row * tl.num_programs(1) + tl.program_id(1)
    feature = first_feature + tl.arange(0, WIDTH)[:, None]
    tl.store(out + row[None, :] * FEATURES + feature, total, (feature < FEATURES) & real[None, :])


def dtype_of(weight: Weight) -> torch.dtype:
    """The type of the activations that the weight was made for."""
    return weight.dtype if isinstance(weight, QuantizedWeight) else plain(weight).dtype  # type: ignore[union-attr]


def tile_for(target: Target, operation: str, weight: Weight, rows: int) -> Tile:
    """The tile for a weight that meets so many rows. `operation` is that of a `Problem`."""
    activations = type_name(dtype_of(weight))
    stored = weight.format if isinstance(weight, QuantizedWeight) else activations
    problem = Problem(
        operation, stored, stored if isinstance(weight, NativeWeight) else activations, weight.shape, rows
    )
    tile = target.measured(problem)
    return target.matmul(problem) if tile is None or (tile.library and not _library_can_multiply(weight)) else tile


def multiply(
    launch: Launcher,
    x: Matrix,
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
    (rows, parts, features), dtype = out.shape, dtype_of(weight)
    format = weight.format if isinstance(weight, QuantizedWeight) else None
    matrix = weight.tensors if isinstance(weight, QuantizedWeight) else (plain(weight), None, None)
    if isinstance(weight, NativeWeight) and isinstance(x, Tensor):
        x, topk_weights = quantize(launch, x, weight, topk_weights), None
    values, group_scales, row_scales = (x, None, None) if isinstance(x, Tensor) else operands(x)
    routing = (None, None, None) if routes is None else (routes.choices, routes.experts, routes.counts)
    row_tiles = ceil_div(rows, tile.rows) if routes is None else len(routes.counts)
    wait = WGMMA_RACES and launch.target.capability == 90 and isinstance(weight, PackedWeight) and dtype.itemsize == 2
    launch(
        _matmul,
        (row_tiles * ceil_div(weight.shape[-2], tile.columns), parts),
        *(values, group_scales, row_scales, *matrix, bias, *routing, topk_weights, out),
        *(rows, row_tiles, values.stride(0), rows // max(len(values), 1), features, values.shape[1]),
        *(format, activation, operand_type(dtype), launch.target.run, wait, tile.stages, tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def linear(launch: Launcher, x: Matrix, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    tile = tile_for(launch.target, "linear", weight, x.shape[0])
    if tile.library:
        return _library_linear(launch, x, weight, bias)
    out = torch.empty(x.shape[0], weight.shape[0], dtype=dtype_of(weight), device=launch.device)
    _dense(launch, x, weight, out, tile, bias=bias)
    return out


def gated_linear(launch: Launcher, x: Matrix, gate_up: Weight, activation: Activation, consumer: Weight | None) -> Rows:
    """activation(gate) * up, in the form in which `consumer` multiplies it."""
    rows, width = x.shape[0], gate_up.shape[0] // 2
    out = new_rows(consumer if width <= WIDEST_QUANTIZED else None, rows, width, dtype_of(gate_up), launch.device)
    tile = tile_for(launch.target, "gated", gate_up, rows)
    if tile.library:
        finish(launch, _library_linear(launch, x, gate_up)[:, None], out, activation=activation)
    else:
        _dense(launch, x, gate_up, out, tile, activation=activation)
    return out


def logits(launch: Launcher, x: Tensor, head: Weight, out: Tensor) -> None:
    """Writes x @ head.T to contiguous float32 `out`."""
    _dense(launch, x, head, out, tile_for(launch.target, "logits", head, len(x)))


def _dense(
    launch: Launcher,
    x: Matrix,
    weight: Weight,
    out: Matrix,
    tile: Tile,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """Writes a product to contiguous `out`. Tiles that are too few to fill the chip also split the input features."""
    rows, (features, depth) = x.shape[0], weight.shape

    def splits_with(tile: Tile) -> int:
        """A part writes a float32 tile, which must stay small beside what it reads. No loop's step is over 256."""
        programs = ceil_div(rows, tile.rows) * ceil_div(features, tile.columns)
        return launch.target.splits(tile, programs, most=depth // max(256, 8 * tile.rows))

    wide = isinstance(out, Tensor) and out.itemsize == 4
    if tile.rows > 128 and (wide or splits_with(tile) > 1):
        tile = replace(tile, rows=128)  # a taller one spills registers when it writes float32
    if (splits := splits_with(tile)) == 1 and isinstance(out, Tensor):
        multiply(launch, x, weight, out[:, None], tile, bias=bias, activation=activation)
    else:  # `finish` sums the parts. It also sees whole rows, so only it can quantize them.
        dtype = torch.float32 if splits > 1 else dtype_of(weight)
        parts = torch.empty(rows, splits, features, dtype=dtype, device=launch.device)
        multiply(launch, x, weight, parts, tile)
        finish(launch, parts, out, bias, activation)


def _library_can_multiply(weight: Weight) -> bool:
    """Of the products with quantized inputs, PyTorch has only FP8 with a scale for each row, giving bfloat16."""
    if not isinstance(weight, NativeWeight):
        return True
    return weight.format == "fp8" and weight.dtype == torch.bfloat16 and not any(size % 16 for size in weight.shape)


def _library_linear(launch: Launcher, x: Matrix, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """`linear` by PyTorch's kernels. A packed weight is first decoded whole, into memory that is freed again."""
    if isinstance(weight, NativeWeight):
        x = quantize(launch, x, weight) if isinstance(x, Tensor) else x
        assert isinstance(x, FP8Tensor) and weight.row_scales is not None
        operands = x.codes.view(torch.float8_e4m3fn), weight.codes[0].T, x.row_scales[:, None], weight.row_scales
        return torch._scaled_mm(*operands, bias=bias, out_dtype=weight.dtype, use_fast_accum=True)
    matrix = unpack(launch, weight) if isinstance(weight, PackedWeight) else plain(weight)
    assert isinstance(x, Tensor) and isinstance(matrix, Tensor)
    return F.linear(x, matrix, bias)
