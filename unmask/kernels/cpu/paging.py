"""Describes a KV cache and a batch to the C side, as the structs of csrc/api.h."""

import struct

import torch
from torch import Tensor

from unmask.kernels.cpu.library import MAX_HEAD_DIM, PANEL, address, mismatch
from unmask.kernels.interface import AttentionBatch, KVCache


def new_cache(pages: int, page_size: int, heads: int, dim: int) -> KVCache:
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"the CPU kernels take heads of up to {MAX_HEAD_DIM} dimensions, not {dim}")
    keys = torch.empty(pages, heads, dim, page_size, dtype=torch.float32)
    values = torch.empty(pages, heads, -(-dim // PANEL), page_size, PANEL, dtype=torch.float32)
    return KVCache(keys, values, page_size)


def cache_struct(cache: KVCache, query_heads: int, dim: int) -> bytes:
    pages, heads, _, _ = cache.keys.shape
    if query_heads % heads or dim > MAX_HEAD_DIM:
        raise ValueError(f"{query_heads} query heads of {dim} do not fit a cache of {heads} heads")
    keys = address(cache.keys, (pages, heads, dim, cache.page_size))
    values = address(cache.values, (pages, heads, -(-dim // PANEL), cache.page_size, PANEL))
    return struct.pack("2P4q", keys, values, pages, cache.page_size, heads, dim)


def batch_struct(batch: AttentionBatch, rows: int) -> bytes:
    requests, entries = batch.page_starts.numel(), batch.pages.numel()
    return struct.pack(
        "7P3q",
        address(batch.positions, (rows,), torch.int32),
        address(batch.slots, (rows,), torch.int32),
        address(batch.hi, (rows,), torch.int32),
        address(batch.anchors, (rows,), torch.int32),
        address(batch.row_starts, (requests + 1,), torch.int32),
        address(batch.page_starts, (requests,), torch.int32),
        address(batch.pages, (entries,), torch.int32),
        rows,
        requests,
        entries,
    )


def strided_heads(x: Tensor, shape: tuple[int, int, int]) -> tuple[int, int]:
    """The address and row stride of [rows, heads, dim], whose rows may lie apart."""
    if x.dtype is torch.float32 and x.shape == shape and x.is_cpu:
        between_rows, between_heads, within_head = x.stride()
        if within_head == 1 and (between_heads == shape[2] or shape[1] == 1):
            return x.data_ptr(), between_rows
    raise mismatch(x, f"contiguous rows of float32 {list(shape)}")
