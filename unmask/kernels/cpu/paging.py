"""Describes a KV cache and a batch to the C side, as the structs of csrc/api.h."""

import struct
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.kernels.cpu.buffers import lasting
from unmask.kernels.cpu.library import MAX_HEAD_DIM, Format, address, mismatch
from unmask.kernels.interface import AttentionBatch, KVCache

FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float8_e4m3fn: Format.FP8}


@dataclass(frozen=True, slots=True)
class PanelCache(KVCache):
    """Keys and values in the layout that attention multiplies. They are checked once, not at every call."""

    panel: int
    heads: int = field(init=False)
    dim: int = field(init=False)
    struct: bytes = field(init=False)
    headless: bytes = field(init=False)  # the struct of a cache with no heads, to which nothing can be written

    def __post_init__(self) -> None:
        pages, heads, dim, _ = self.keys.shape
        if dim > MAX_HEAD_DIM:
            raise ValueError(f"the CPU kernels take heads of up to {MAX_HEAD_DIM} dimensions, not {dim}")
        shapes = _shapes(pages, self.page_size, heads, dim, self.panel)
        dtype = self.keys.dtype
        pointers = address(self.keys, shapes[0], dtype), address(self.values, shapes[1], dtype)
        object.__setattr__(self, "heads", heads)
        object.__setattr__(self, "dim", dim)
        for name, own in (("struct", heads), ("headless", 0)):
            described = struct.pack("2P5q", *pointers, FORMATS[dtype], pages, self.page_size, own, dim)
            object.__setattr__(self, name, described)


def _shapes(pages: int, page_size: int, heads: int, dim: int, panel: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (pages, heads, dim, page_size), (pages, heads, -(-dim // panel), page_size, panel)


def new_cache(pages: int, page_size: int, heads: int, dim: int, panel: int, dtype: torch.dtype) -> KVCache:
    keys, values = (lasting(shape, dtype) for shape in _shapes(pages, page_size, heads, dim, panel))
    return PanelCache(keys, values, page_size, panel)


def fitting(cache: KVCache, panel: int, query_heads: int, dim: int) -> PanelCache:
    """The cache, if this build of the backend made it and such queries can use it."""
    if not isinstance(cache, PanelCache) or cache.panel != panel or query_heads % cache.heads or dim != cache.dim:
        raise ValueError(f"expected a cache of the CPU backend that suits {query_heads} query heads of {dim}")
    return cache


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
        if within_head == 1 and (between_heads == shape[2] or shape[1] <= 1):
            return x.data_ptr(), between_rows
    raise mismatch(x, f"contiguous rows of float32 {list(shape)}")
