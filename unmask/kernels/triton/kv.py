"""The norms and the rotation of q, k and v, fused with the write of k and v to their pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.kernels.triton.launch import Launcher, as_stored, ceil_div
from unmask.kernels.triton.minifloat import encode_e4m3


@triton.jit
def _transform(
    tile: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    target: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    rotary: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Moves ROWS heads, counted over all rows, to their row's slot in `target`, or with no slots to the same row."""
    index = tile * ROWS + tl.arange(0, ROWS)[:, None]
    row, head = (index // HEADS).to(tl.int64), (index % HEADS).to(tl.int64)
    d = tl.arange(0, COLUMNS)[None, :]
    slot = tl.where(row < rows, row, -1) if slots is None else tl.load(slots + row, row < rows, -1).to(tl.int64)
    inside = (slot >= 0) & (d < DIM)
    source += row * stride + head * DIM
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    if weight is not None:
        x *= tl.load(weight + d, d < DIM, 0.0).to(tl.float32)
    if rotary is not None:
        HALF: tl.constexpr = TURNED // 2
        turns = inside & (d < TURNED)
        across = (d + HALF) % TURNED
        partner = tl.load(source + across, turns, 0.0).to(tl.float32)
        if weight is not None:
            partner *= tl.load(weight + across).to(tl.float32)
        angle = rotary + tl.load(positions + row, row < rows, 0).to(tl.int64) * TURNED + d % HALF
        x = x * tl.load(angle, turns, 1.0) + tl.where(d < HALF, -partner, partner) * tl.load(angle + HALF, turns, 0.0)
    if NORM:
        x *= scale
    if scales is not None:
        x *= tl.load(scales + tl.load(positions + row, row < rows, 0)).to(tl.float32)
    if target.dtype.element_ty == tl.uint8:
        x = encode_e4m3(x)
    tl.store(target + (slot * HEADS + head) * DIM + d, x, inside)


@triton.jit(do_not_specialize=["rows", "q_tiles", "kv_tiles", "positions", "slots"])
def _store_kv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotary: tl.tensor,
    q_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    q_tiles: tl.tensor,
    kv_tiles: tl.tensor,
    eps: tl.tensor,
    V_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    # fmt: off
    if tile < q_tiles:
        if q is not None:
            _transform(tile, q, q_stride, out, None, q_norm, rotary, q_scales, positions, rows, eps,
                       q_norm is not None, HEADS, DIM, TURNED, ROWS, COLUMNS)
    elif k is not None:
        if tile < q_tiles + kv_tiles:
            _transform(tile - q_tiles, k, k_stride, keys, slots, k_norm, rotary, None, positions, rows, eps,
                       k_norm is not None, KV_HEADS, DIM, TURNED, ROWS, COLUMNS)
        else:
            _transform(tile - q_tiles - kv_tiles, v, v_stride, values, slots, None, None, None, positions, rows, eps,
                       V_NORM, KV_HEADS, DIM, TURNED, ROWS, COLUMNS)
    # fmt: on


def store_kv(
    launch: Launcher, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
) -> Tensor:
    (rows, heads, head_dim), kv_heads = q.shape, k.shape[1]
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    tile = launch.target.elementwise(head_dim)
    q_tiles, kv_tiles = ceil_div(rows * heads, tile.rows), ceil_div(rows * kv_heads, tile.rows)
    rotary, turned = (
        (None, 0) if transform.rotary is None else (transform.rotary.contiguous(), transform.rotary.shape[1])
    )
    # A tensor with no heads has no address. With None in its place, its branch is not compiled.
    *sources, target = (each if each.shape[1] else None for each in (q, k, v, out))
    launch(
        _store_kv,
        (q_tiles + 2 * kv_tiles,),
        *(*sources, q.stride(0), k.stride(0), v.stride(0), target, as_stored(cache.keys), as_stored(cache.values)),
        *(transform.q_norm, transform.k_norm, rotary, transform.q_scales, batch.positions, batch.slots),
        *(rows, q_tiles, kv_tiles, float(transform.eps)),
        *(transform.v_norm, heads, kv_heads, head_dim, turned, tile.rows, tile.columns),
        num_warps=tile.warps,
    )
    return out
