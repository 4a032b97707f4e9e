"""The expert layer: choices sorted by expert on the device, and then two grouped matmuls."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import RoutedRows
from unmask.kernels.triton.launch import Launcher, ceil_div
from unmask.kernels.triton.matmul import Routes, dtype_of, multiply, tile_for
from unmask.kernels.triton.tiles import power_of_two


@triton.jit(do_not_specialize=["total", "all_tiles", "topk_ids"])
def _route(
    topk_ids: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    all_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per expert. Each counts the lower experts' choices for itself, so programs need not talk."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    chosen = tl.full((EXPERTS,), 0, tl.int32)
    for start in range(0, total, BLOCK):
        chosen += tl.histogram(tl.load(topk_ids + start + lane, lane < total - start, expert).to(tl.int32), EXPERTS)
    first_tile = tl.sum(tl.where(tl.arange(0, EXPERTS) < expert, (chosen + ROWS - 1) // ROWS, 0))

    count = 0
    for start in range(0, total, BLOCK):
        mine = (tl.load(topk_ids + start + lane, lane < total - start, -1) == expert).to(tl.int32)
        tl.store(choices + first_tile * ROWS + count + tl.cumsum(mine, 0) - 1, start + lane, mine != 0)
        count += tl.sum(mine)

    # The last expert also takes the tiles that are left over, and they get no choices.
    tiles = tl.where(expert == tl.num_programs(0) - 1, all_tiles - first_tile, (count + ROWS - 1) // ROWS)
    for start in range(0, tiles, BLOCK):
        tile = start + lane
        tl.store(experts + first_tile + tile, expert, tile < tiles)
        tl.store(counts + first_tile + tile, count - tile * ROWS, tile < tiles)


def route(launch: Launcher, topk_ids: Tensor, num_experts: int, tile_rows: int) -> Routes:
    """Lays the choices out in tiles. A graph needs a fixed grid, so there are as many as any routing can fill."""
    total = topk_ids.numel()
    tiles = (total + min(num_experts, total) * (tile_rows - 1)) // tile_rows
    choices, experts, counts = (topk_ids.new_empty(tiles, n, dtype=torch.int32) for n in (tile_rows, 1, 1))
    arguments = (
        topk_ids.contiguous(),
        choices,
        experts,
        counts,
        total,
        tiles,
        max(32, power_of_two(num_experts)),
        tile_rows,
    )
    launch(_route, (num_experts,), *arguments, BLOCK=2048, num_warps=8)
    return Routes(choices, experts.flatten(), counts.flatten())


def expert_outputs(launch: Launcher, routed: RoutedRows) -> Tensor:
    """[rows, k, features]: each choice's weighted result, for the caller to sum in the order of choice."""
    x, gate_up, down, topk_ids, topk_weights, activation = routed.arguments
    (rows, k), (num_experts, features, inner) = topk_ids.shape, down.shape
    mean = ceil_div(rows * k, num_experts)
    first = tile_for(launch.target, "experts", gate_up, mean)
    routes = route(launch, topk_ids, num_experts, first.rows)
    second = replace(tile_for(launch.target, "experts", down, mean), rows=first.rows)  # They share the routes.
    hidden, results = (topk_ids.new_empty(rows * k, 1, width, dtype=dtype_of(down)) for width in (inner, features))
    multiply(launch, x, gate_up, hidden, first, activation=activation, routes=routes)
    multiply(launch, hidden[:, 0], down, results, second, routes=routes, topk_weights=topk_weights.contiguous())
    return results.view(rows, k, features)
