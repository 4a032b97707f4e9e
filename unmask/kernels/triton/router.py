"""A router in one launch: its projection, the choice of experts and their weights. Block routing takes two."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.routing import BlockRouting, GroupedRouting, SoftmaxRouting
from unmask.kernels.triton.launch import Launcher, ceil_div, operand_type
from unmask.kernels.triton.tiles import power_of_two

ROWS = 16  # the fewest that tensor cores take, so that a canvas makes as many programs as it can
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _places(ranks: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each lane's place among its row's COUNT highest, or -1. Even a row of NaN gives every place to a real lane."""
    ranks = tl.where(real, tl.where(ranks > LOWEST, ranks, LOWEST), -float("inf"))
    lane = tl.arange(0, ranks.shape[1])[None, :]
    places = tl.full(ranks.shape, -1, tl.int32)
    for place in range(COUNT):
        best = lane == tl.argmax(ranks, 1, keep_dims=True)
        places, ranks = tl.where(best, place, places), tl.where(best, -float("inf"), ranks)
    return places


@triton.jit
def _in_best_groups(ranks: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = ranks.shape[0]
    PADDED: tl.constexpr = ranks.shape[1] // SPAN
    grouped = tl.where(ranks > LOWEST, ranks, -float("inf")).reshape(ROWS, PADDED, SPAN)
    first, where = tl.max(grouped, 2, return_indices=True)
    second = tl.max(tl.where(tl.arange(0, SPAN)[None, None, :] == where[:, :, None], -float("inf"), grouped), 2)
    kept = _places(first + second, tl.arange(0, PADDED)[None, :] < GROUPS, KEPT) >= 0
    return kept[:, :, None].broadcast_to(ROWS, PADDED, SPAN).reshape(ROWS, PADDED * SPAN)


@triton.jit(do_not_specialize=["rows"])
def _select_experts(
    x: tl.tensor,
    router: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each group of SIZE experts takes SPAN lanes. With a bias the routing is grouped, and otherwise by softmax."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, k = tl.arange(0, LANES)[None, :], tl.arange(0, DEPTH)
    real = (lane // SPAN < GROUPS) & (lane % SPAN < SIZE)
    expert = lane // SPAN * SIZE + lane % SPAN
    logits = tl.full((ROWS, LANES), 0.0, tl.float32)
    for start in range(0, depth, DEPTH):
        within = k < depth - start
        inputs = tl.load(x + row * x_stride + start + k[None, :], (row < rows) & within[None, :], 0.0)
        tile = tl.load(router + expert * depth + start + k[:, None], real & within[:, None], 0.0)
        logits = tl.dot(inputs.to(OPERAND), tile.to(OPERAND), logits, input_precision="ieee")

    if bias is None:
        places = _places(logits, real, TOP_K)
        scaled = tl.where(real, logits * scale, -float("inf"))
        weights = tl.exp(scaled - tl.max(scaled, 1, keep_dims=True))
        weights /= tl.sum(tl.where(places >= 0, weights, 0.0) if RENORMALIZE else weights, 1, keep_dims=True)
        if expert_scales is not None:
            weights *= tl.load(expert_scales + expert, real, 0.0)
    else:
        weights = 1 / (1 + tl.exp(-logits))
        ranks = weights + tl.load(bias + expert, real, -float("inf"))
        places = _places(ranks, real & _in_best_groups(ranks, GROUPS, KEPT, SPAN), TOP_K)
        if RENORMALIZE:
            weights /= tl.sum(tl.where(places >= 0, weights, 0.0), 1, keep_dims=True) + 1e-20
        weights *= scale
    chosen = (row < rows) & (places >= 0)
    tl.store(topk_ids + row * TOP_K + places, expert.broadcast_to(ROWS, LANES), chosen)
    tl.store(topk_weights + row * TOP_K + places, weights, chosen)


def select_experts(
    launch: Launcher, x: Tensor, router: Tensor, routing: SoftmaxRouting | GroupedRouting
) -> tuple[Tensor, Tensor]:
    (experts, depth), rows = router.shape, len(x)
    ids, weights = (x.new_empty(rows, routing.top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    bias, expert_scales, groups, kept = None, None, 1, 1
    if isinstance(routing, GroupedRouting):
        bias, groups, kept = routing.bias, routing.groups, routing.kept_groups
        scale, renormalize = routing.scale, routing.top_k > 1
    else:
        expert_scales, scale, renormalize = routing.expert_scales, routing.logit_scale, routing.renormalize
    span = power_of_two(experts // groups)
    lanes = max(16, power_of_two(groups) * span)
    # A program streams the whole router, so it keeps as much of it in flight as shared memory allows.
    stage = 2048 if x.dtype == torch.float32 else 16384 if launch.target.roomy else 8192
    launch(
        _select_experts,
        (ceil_div(rows, ROWS),),
        *(x, router, bias, expert_scales, ids, weights, rows, depth, x.stride(0), float(scale)),
        *(routing.top_k, renormalize, groups, kept, experts // groups, span, lanes),
        *(operand_type(x.dtype), ROWS, min(128, max(16, stage // lanes))),
        num_warps=8,
        num_stages=4,
    )
    return ids, weights


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["positions"])
def _select_in_blocks(
    logits: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes the block that starts at its row. Most rows start none."""
    first = tl.program_id(0).to(tl.int64)
    row, lane = first + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    member = (row < rows) & (tl.maximum(row - tl.load(positions + row, row < rows, 0) % BLOCK, 0) == first)
    if tl.sum(member.to(tl.int32)) > 0:
        real = lane < EXPERTS
        weights = 1 / (1 + tl.exp(-tl.load(logits + row * EXPERTS + lane, member & real, 0.0)))
        ranks = weights + tl.load(bias + lane, real, 0.0)
        worth = tl.max(tl.where(member, ranks, -float("inf")), 0, keep_dims=True)
        places = _places(ranks, _places(worth, real, CAPACITY) >= 0, TOP_K)
        if TOP_K > 1:
            weights /= tl.sum(tl.where(places >= 0, weights, 0.0), 1, keep_dims=True) + 1e-20
        chosen = member & (places >= 0)
        tl.store(topk_ids + row * TOP_K + places, lane.broadcast_to(ROWS, LANES), chosen)
        tl.store(topk_weights + row * TOP_K + places, weights * scale, chosen)


def select_in_blocks(launch: Launcher, logits: Tensor, routing: BlockRouting) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    ids, weights = (logits.new_empty(rows, routing.top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    launch(
        _select_in_blocks,
        (rows,),
        *(logits, routing.bias, routing.positions, ids, weights, rows, float(routing.scale)),
        *(experts, routing.top_k, routing.capacity, routing.block, power_of_two(routing.block), power_of_two(experts)),
        num_warps=8,
    )
    return ids, weights
