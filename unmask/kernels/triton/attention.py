"""Paged attention over per-row key ranges.

A *query* is one row's head. The queries of a request that share a KV head are counted row by row and cut into tiles, so
a key tile is loaded once for the whole group, whatever its size. Request r's tiles begin at its first query // QUERIES
+ r: that leaves every request enough tiles, and the grid needs only the numbers of rows and requests.

A tile's *interior* is the run of keys that all its queries see. Where arithmetic sets the pace, those go through a loop
with no mask, and only the *edges* on either side are masked. Decoding waits for memory instead, so its tiles take all
their keys through the masked loop, and start their loads only once.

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
from unmask.kernels.triton.tables import Problem, Tile, type_name
from unmask.kernels.triton.tiles import MAX_SPLITS, Target, power_of_two

KEYS_PER_SPLIT = tl.constexpr(256)  # fewer are not worth a program and its share of the merge
SEARCH = tl.constexpr(256)  # requests that a program looks through at a time to find its own
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a query with no key yet never computes inf - inf


@triton.jit
def _cached(heads: tl.tensor, d: tl.tensor, DIM: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    tile = tl.load(heads[:, None] + d, d < DIM, 0.0)  # The compiler drops the mask if DIM is a power of two.
    if tile.dtype == tl.uint8:
        tile = decode_e4m3(tile)
    return tile.to(OPERAND)


@triton.jit
def _slots(pages: tl.tensor, position: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    page = (position.to(tl.uint32) // PAGE).to(tl.int32)  # Unsigned division is a plain shift.
    return (tl.load(pages + page) - page) * PAGE + position


@triton.jit
def _add_keys(
    softmax: tl.tuple,
    inputs: tl.tuple,
    slots: tl.tensor,
    visible: tl.tensor,
    KV_HEADS: tl.constexpr,
    FOLD: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Adds the keys in `slots` to each query's running softmax: its top score, its mass and its sum of values.

    `visible` is [queries, keys], or None if every query sees every key.
    """
    top, mass, total = softmax
    queries, own_head, keys, values, d, value_d, scale = inputs
    folded = tl.arange(0, slots.shape[0]) % FOLD
    place = (slots.to(tl.int64) * (KV_HEADS * FOLD) + folded) * DIM
    scores = tl.dot(queries, _cached(keys + place, d, DIM, queries.dtype).T, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    if FOLD > 1:
        scores = tl.where(own_head[:, None] == folded[None, :], scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)  # Scaling and subtracting are then one instruction a score.
    weights, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    mass = mass * fade + tl.sum(weights, 1)
    tile_values = _cached(values + place, value_d, DIM, queries.dtype)
    return new_top, mass, tl.dot(weights.to(queries.dtype), tile_values, total * fade[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["his", "anchors", "row_starts", "page_starts", "pages", "rows", "requests", "window"])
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
    rows: tl.tensor,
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
    INTERIOR: tl.constexpr,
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

    # Rows and heads are counted from the tile's first, which makes most offsets constants that need no register.
    real = tl.arange(0, QUERIES) < end - first
    query = tl.arange(0, QUERIES) + (0 if QUERIES % GROUP == 0 else first % GROUP)
    first_row, row, head = first // GROUP, query // GROUP, query % GROUP
    hi = tl.load(his + first_row + row, real, 0)
    if anchors is None:
        start, stop = 0, tl.max(hi)
    else:
        lo = tl.maximum(tl.load(anchors + first_row + row, real, 0) - window + 1, 0)
        stop = tl.max(tl.where(lo < hi, hi, 0))
        start = tl.min(tl.where(lo < hi, lo, stop))
    part, parts = (0, 1) if partial is None else (tl.program_id(2), tl.num_programs(2))
    first_result = ((part * rows + first_row) * KV_HEADS + kv_head) * GROUP
    result = row * (KV_HEADS * GROUP) + head  # Results are [parts, rows, heads].
    if partial is not None:
        share = tl.maximum(tl.cdiv(stop - start, parts * KEYS) * KEYS, KEYS_PER_SPLIT)
        start += part * share
        stop = tl.minimum(stop, start + share)
        if (parts > 1) & (start >= stop):
            tl.store(log_sums + first_result + result, NO_SCORE, real)
            return

    d = tl.arange(0, WIDTH)[None, :]
    value_d = value_slice * (WIDTH // SLICES) + tl.arange(0, WIDTH // SLICES)[None, :]
    q += first_row.to(tl.int64) * q_stride + kv_head * GROUP * DIM
    queries = tl.load(q + (row * q_stride + head * DIM)[:, None] + d, real[:, None] & (d < DIM), 0.0).to(OPERAND)
    pages += tl.load(page_starts + request)
    in_slot = kv_head * FOLD * DIM
    inputs = queries, head // (GROUP // FOLD), keys + in_slot, values + in_slot, d, value_d, scale
    softmax = (
        tl.full((QUERIES,), NO_SCORE, tl.float32),
        tl.full((QUERIES,), 0.0, tl.float32),
        tl.full((QUERIES, WIDTH // SLICES), 0.0, tl.float32),
    )

    # If a step of the interior takes whole pages, or keys of one page, then it needs no division for each key.
    ALIGNED: tl.constexpr = KEYS % PAGE == 0 or PAGE % KEYS == 0
    # Steps that do divide take half as many keys, and the edges come first. Otherwise the largest tiles would spill.
    FEWER: tl.constexpr = max(KEYS // 2, 16) if INTERIOR else KEYS
    inner, length = start, 0  # the interior's first key, and its number of keys
    if INTERIOR:
        if anchors is not None:
            inner = tl.maximum(inner, tl.max(lo))
            if ALIGNED:
                inner = tl.cdiv(inner, min(PAGE, KEYS)) * min(PAGE, KEYS)
        length = tl.maximum(tl.minimum(tl.min(tl.where(real, hi, stop)), stop) - inner, 0) // KEYS * KEYS

    for base in range(start + length, stop, FEWER):
        position = base + tl.arange(0, FEWER * FOLD) // FOLD
        if INTERIOR and anchors is not None:  # Both edges are counted as one run, as if the interior came before it.
            position = tl.where(position < inner + length, position - length, position)
        visible = position[None, :] < hi[:, None]
        if anchors is not None:
            visible &= position[None, :] >= lo[:, None]
        slots = _slots(pages, tl.minimum(position, stop - 1), PAGE)  # Later slots may hold NaN, or have no page.
        softmax = _add_keys(softmax, inputs, slots, visible, KV_HEADS, FOLD, DIM)

    if INTERIOR:
        STEP: tl.constexpr = KEYS if ALIGNED else FEWER
        key = tl.arange(0, STEP * FOLD) // FOLD
        for base in range(inner, inner + length, STEP):
            if ALIGNED:
                in_page = base % PAGE + key if PAGE > KEYS else key % PAGE
                slots = tl.load(pages + base // PAGE + key // PAGE) * PAGE + in_page
            else:
                slots = _slots(pages, base + key, PAGE)
            softmax = _add_keys(softmax, inputs, slots, None, KV_HEADS, FOLD, DIM)

    top, mass, total = softmax
    total = tl.where(mass[:, None] == 0, 0.0, total * (1 / mass)[:, None])
    offsets, inside = result[:, None] * DIM + value_d, real[:, None] & (value_d < DIM)
    if partial is not None and parts > 1:  # decided at run time, so that splitting compiles no second kernel
        log_sum = tl.where(mass == 0, NO_SCORE, top + tl.log2(mass))  # alike in all slices
        tl.store(log_sums + first_result + result, log_sum, real)
        tl.store(partial + first_result.to(tl.int64) * DIM + offsets, total, inside)
    else:
        tl.store(out + first_result.to(tl.int64) * DIM + offsets, total, inside)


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
    index = part.to(tl.int64) * queries + query
    log_sum = tl.load(log_sums + index, (query < queries) & (part < parts), NO_SCORE)
    weight = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
    results = tl.load(partial + index * DIM + d, (log_sum != NO_SCORE) & (d < DIM), 0.0)
    average = tl.sum(weight * results, 1, keep_dims=True) / tl.sum(weight, 1, keep_dims=True)
    tl.store(out + query * DIM + d, average, (query < queries) & (d < DIM))


def _tile(target: Target, q: Tensor, cache: KVCache, requests: int) -> Tile:
    (rows, heads, head_dim), kv_heads = q.shape, cache.keys.shape[2]
    queries = ceil_div(rows * heads // kv_heads, requests)
    # Wide heads keep up with memory in any tile, so what matters is how many programs the whole forward makes.
    size = queries if head_dim <= 128 else rows * heads
    problem = Problem("attention", type_name(cache.keys.dtype), type_name(q.dtype), (heads, kv_heads, head_dim), size)
    return target.measured(problem) or target.attention(queries, head_dim, q.dtype, cache.keys.itemsize == 1)


def attend(launch: Launcher, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int) -> Tensor:
    (rows, heads, head_dim), kv_heads, requests = q.shape, cache.keys.shape[2], len(batch.row_starts) - 1
    out = q.new_empty(rows, heads * head_dim)
    if not rows:
        return out
    tile = _tile(launch.target, q, cache, requests)
    # One instruction turns two FP8 values into float16, so that is the type in which they are multiplied. But queries
    # that change their type stay in registers, which have no room for the widest heads.
    in_float16 = cache.keys.itemsize == 1 and q.itemsize == 2 and head_dim <= 256
    operand = tl.float16 if in_float16 else operand_type(q.dtype)
    pages = [t if launch.target.capability >= 89 else as_stored(t) for t in (cache.keys, cache.values)]
    fold = math.gcd(tile.heads, kv_heads)
    kv_heads //= fold
    group = heads // kv_heads
    programs = max(ceil_div(rows * group, tile.rows), min(requests, rows)) * kv_heads * tile.slices
    splits = launch.target.splits(tile, programs, (window + rows) // KEYS_PER_SPLIT.value if window else MAX_SPLITS)
    partial, log_sums, width = None, None, max(16, power_of_two(head_dim))
    if tile.fill != 0:  # A tile that never splits is compiled without the code for it, which takes registers too.
        log_sums = q.new_empty(splits * rows * heads if splits > 1 else 1, dtype=torch.float32)
        partial = log_sums.new_empty(len(log_sums), head_dim)
    launch(
        _attend,
        (rows * group // tile.rows + requests, kv_heads * tile.slices, splits),
        *(q, *pages, out, partial, log_sums),
        *(batch.hi, batch.anchors if window else None, batch.row_starts, batch.page_starts, batch.pages),
        *(rows, requests, window, q.stride(0), scale * math.log2(math.e)),
        *(kv_heads, fold, group, head_dim, cache.page_size, operand),
        *(tile.rows, tile.columns, width, tile.slices, tile.interior),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        queries = max(1, 512 // width)
        arguments = partial, log_sums, out, rows * heads, splits, head_dim, queries, MAX_SPLITS, width
        launch(_merge, (ceil_div(rows * heads, queries),), *arguments, num_warps=8)
    return out
