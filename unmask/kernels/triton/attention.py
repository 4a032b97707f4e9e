"""Paged attention over per-row key ranges.

A *query* is one row's head. The queries of a request that share a KV head are counted row by row and cut into tiles, so
a key tile is loaded once for the whole group, whatever its size. Request r's tiles begin at its first query // QUERIES
+ r: that leaves every request enough tiles, and the grid needs only the numbers of rows and requests.

When the tiles are too few to fill the chip, each one's keys are split over several programs, and `_merge` combines
their results. The host chooses the number of splits from shapes alone, so a short context leaves most of them with no
keys. Those write one number a query and stop.

A warp group has registers for the sums of 256 dimensions. So a wider head is cut into *slices* of its values, each with
a program that computes the scores for itself.

In the interpreter, where a program costs more than its arithmetic, FOLD KV heads count as one: their keys alternate in
a tile, and a mask shows each query its own.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import AttentionBatch, KVCache
from unmask.kernels.triton.launch import Launcher, as_stored, ceil_div, operand_type
from unmask.kernels.triton.minifloat import decode_e4m3
from unmask.kernels.triton.tiles import MAX_SPLITS, power_of_two

KEYS_PER_SPLIT = tl.constexpr(256)  # fewer are not worth a program and its share of the merge
SEARCH = tl.constexpr(256)  # requests that a program looks through at a time to find its own
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query with no key yet never computes inf - inf


@triton.jit
def _cached(pointers: tl.tensor, wanted: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    tile = tl.load(pointers, wanted, 0.0)
    if tile.dtype == tl.uint8:
        tile = decode_e4m3(tile)
    return tile.to(OPERAND)


@triton.jit(do_not_specialize=["his", "anchors", "row_starts", "page_starts", "pages", "requests", "window"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    his: tl.tensor,
    anchors: tl.tensor,
    row_starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    requests: tl.tensor,
    window: tl.tensor,
    q_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    FOLD: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    OPERAND: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    tile, kv_head, value_slice = tl.program_id(0), tl.program_id(1) // SLICES, tl.program_id(1) % SLICES
    request = -1
    for base in range(0, requests, SEARCH):
        other = base + tl.arange(0, SEARCH)
        first_tile = tl.load(row_starts + other, other < requests, 0) * GROUP // QUERIES + other
        request += tl.sum(((other < requests) & (first_tile <= tile)).to(tl.int32))
    first, end = tl.load(row_starts + request) * GROUP, tl.load(row_starts + request + 1) * GROUP
    first += (tile - request - first // QUERIES) * QUERIES
    if first >= end:
        return

    query = first + tl.arange(0, QUERIES)
    real = query < end
    row, head = query // GROUP, kv_head * GROUP + query % GROUP
    hi = tl.load(his + row, real, 0)
    if anchors is None:
        start, stop = 0, tl.max(hi)
    else:
        lo = tl.maximum(tl.load(anchors + row, real, 0) - window + 1, 0)
        stop = tl.max(tl.where(lo < hi, hi, 0))
        start = tl.min(tl.where(lo < hi, lo, stop))
    part, parts = tl.program_id(2), tl.num_programs(2)
    index = (row * (KV_HEADS * GROUP) + head).to(tl.int64) * parts + part
    share = tl.maximum(tl.cdiv(stop - start, parts * KEYS) * KEYS, KEYS_PER_SPLIT)
    start += part * share
    stop = tl.minimum(stop, start + share)
    if (parts > 1) & (start >= stop):
        tl.store(log_sums + index, NO_SCORE, real)
        return

    d = tl.arange(0, WIDTH)[None, :]
    value_d = value_slice * (WIDTH // SLICES) + tl.arange(0, WIDTH // SLICES)[None, :]
    q += (row.to(tl.int64) * q_stride + head * DIM)[:, None]
    queries = tl.load(q + d, real[:, None] & (d < DIM), 0.0).to(OPERAND)
    pages += tl.load(page_starts + request)
    key, folded = tl.arange(0, KEYS * FOLD) // FOLD, tl.arange(0, KEYS * FOLD) % FOLD
    in_slot = (kv_head * FOLD + folded[:, None]) * DIM
    top = tl.full((QUERIES,), NO_SCORE, tl.float32)
    mass = tl.full((QUERIES,), 0.0, tl.float32)
    total = tl.full((QUERIES, WIDTH // SLICES), 0.0, tl.float32)
    for base in range(start, stop, KEYS):
        position = base + key
        wanted = position < stop
        page = (position.to(tl.uint32) // PAGE).to(tl.int32)  # Unsigned division is a plain shift.
        slot = (tl.load(pages + page, wanted, 0) - page) * PAGE + position
        place = slot[:, None].to(tl.int64) * (KV_HEADS * FOLD * DIM) + in_slot
        tile_keys = _cached(keys + place + d, wanted[:, None] & (d < DIM), OPERAND)
        scores = tl.dot(queries, tile_keys.T, input_precision="ieee")
        visible = position[None, :] < hi[:, None]
        if anchors is not None:
            visible &= position[None, :] >= lo[:, None]
        if FOLD > 1:
            visible &= (query % GROUP // (GROUP // FOLD))[:, None] == folded[None, :]
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
        tile_values = _cached(values + place + value_d, wanted[:, None] & (value_d < DIM), OPERAND)
        total = tl.dot(weights.to(OPERAND), tile_values, total * fade[:, None], input_precision="ieee")

    total = tl.where(mass[:, None] == 0, 0.0, total * (1 / mass)[:, None])
    result, inside = index[:, None] * DIM + value_d, real[:, None] & (value_d < DIM)
    if parts > 1:  # decided at run time, so that splitting compiles no second kernel
        tl.store(log_sums + index, tl.where(mass == 0, NO_SCORE, top + tl.log2(mass)), real)  # alike in all slices
        tl.store(partial + result, total, inside)
    else:
        tl.store(out + result, total, inside)


@triton.jit(do_not_specialize=["queries", "parts"])
def _merge(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Averages each query's results over the parts of its key range, weighted by their softmax masses."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    part, d = tl.arange(0, PARTS)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    index = query * parts + part
    log_sum = tl.load(log_sums + index, (query < queries) & (part < parts), NO_SCORE)
    weight = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
    results = tl.load(partial + index * DIM + d, (log_sum != NO_SCORE) & (d < DIM), 0.0)
    average = tl.sum(weight * results, 1, keep_dims=True) / tl.sum(weight, 1, keep_dims=True)
    tl.store(out + query * DIM + d, average, (query < queries) & (d < DIM))


def attend(launch: Launcher, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int) -> Tensor:
    (rows, heads, head_dim), kv_heads, requests = q.shape, cache.keys.shape[2], len(batch.row_starts) - 1
    out = q.new_empty(rows, heads * head_dim)
    if not rows:
        return out
    fp8 = cache.keys.dtype == torch.float8_e4m3fn
    tile = launch.target.attention(ceil_div(rows * heads // kv_heads, requests), head_dim, q.dtype, fp8)
    # One instruction turns two FP8 values into float16, so that is the type in which they are multiplied.
    operand = tl.float16 if fp8 and q.itemsize == 2 else operand_type(q.dtype)
    pages = [t if launch.target.capability >= 89 else as_stored(t) for t in (cache.keys, cache.values)]
    fold = math.gcd(tile.heads, kv_heads)
    kv_heads //= fold
    group = heads // kv_heads
    programs = max(ceil_div(rows * group, tile.rows), min(requests, rows)) * kv_heads * tile.slices
    splits = launch.target.splits(tile, programs, (window + rows) // KEYS_PER_SPLIT.value if window else MAX_SPLITS)
    log_sums = q.new_empty(rows * heads * splits if splits > 1 else 1, dtype=torch.float32)
    partial, width = log_sums.new_empty(len(log_sums), head_dim), max(16, power_of_two(head_dim))
    launch(
        _attend,
        (rows * group // tile.rows + requests, kv_heads * tile.slices, splits),
        *(q, *pages, out, partial, log_sums),
        *(batch.hi, batch.anchors if window else None, batch.row_starts, batch.page_starts, batch.pages),
        *(requests, window, q.stride(0), scale * math.log2(math.e)),
        *(kv_heads, fold, group, head_dim, cache.page_size, operand),
        *(tile.rows, tile.columns, width, tile.slices),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        queries = max(1, 512 // width)
        arguments = partial, log_sums, out, rows * heads, splits, head_dim, queries, MAX_SPLITS, width
        launch(_merge, (ceil_div(rows * heads, queries),), *arguments, num_warps=8)
    return out
