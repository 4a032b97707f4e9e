"""The expert layer: choices sorted by expert on the device, and then two grouped matmuls."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import Activation, Weight
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.matmul import Routes, multiply, tile_for


@triton.jit(do_not_specialize=["total", "topk_ids"])
def _route(
    topk_ids: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per expert. If `before` choices go to lower experts, its tiles begin at before // ROWS + expert.

    That leaves every expert enough tiles and gives every tile one owner, with no word between programs.
    """
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    lower = tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, total, BLOCK):
        lower += (tl.load(topk_ids + start + lane, lane < total - start, expert) < expert).to(tl.int32)
    before = tl.sum(lower)
    first_tile = before // ROWS + expert

    count = 0
    for start in range(0, total, BLOCK):
        mine = (tl.load(topk_ids + start + lane, lane < total - start, -1) == expert).to(tl.int32)
        tl.store(choices + first_tile * ROWS + count + tl.cumsum(mine, 0) - 1, start + lane, mine != 0)
        count += tl.sum(mine)

    tiles = (before + count) // ROWS - before // ROWS + 1
    for start in range(0, tiles, BLOCK):
        tile = start + lane
        tl.store(experts + first_tile + tile, expert, tile < tiles)
        tl.store(counts + first_tile + tile, count - tile * ROWS, tile < tiles)


def route(launch: Launcher, topk_ids: Tensor, num_experts: int, tile_rows: int) -> Routes:
    tiles = topk_ids.numel() // tile_rows + num_experts
    choices, experts, counts = (topk_ids.new_empty(tiles, n, dtype=torch.int32) for n in (tile_rows, 1, 1))
    arguments = topk_ids.contiguous(), choices, experts, counts, topk_ids.numel(), tile_rows
    launch(_route, (num_experts,), *arguments, BLOCK=2048, num_warps=8)
    return Routes(choices, experts.flatten(), counts.flatten())


def expert_outputs(
    launch: Launcher,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: Activation,
) -> Tensor:
    """[rows, k, features]: each choice's weighted result, for the caller to sum in the order of choice."""
    (rows, k), (num_experts, features, inner) = topk_ids.shape, down.shape
    # Routing is uneven, and a second tile reads the expert's weights again: leave room for twice the mean.
    expected = min(rows, 128, ceil_div(2 * rows * k, num_experts))
    first, second = (tile_for(launch.target, expected, x.dtype, weight) for weight in (gate_up, down))
    routes = route(launch, topk_ids, num_experts, first.rows)
    second = replace(second, rows=first.rows)  # They differ only if the weights' formats do.
    hidden = x.new_empty(rows * k, 1, inner)
    results = x.new_empty(rows * k, 1, features)
    multiply(launch, x, gate_up, hidden, first, activation=activation, routes=routes)
    multiply(launch, hidden[:, 0], down, results, second, routes=routes, topk_weights=topk_weights.contiguous())
    return results.view(rows, k, features)
