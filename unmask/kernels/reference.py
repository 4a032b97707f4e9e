"""The reference backend: plain PyTorch, short enough to trust by reading.

It is the oracle for the other backends and the fallback where they cannot run. To stay simple, its KV write, attention
and experts read their metadata on the host, which the interface forbids the others.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.kernels.formats import FORMATS
from unmask.kernels.formats.base import scale_for
from unmask.kernels.formats.fp8 import to_fp8
from unmask.kernels.interface import (
    Activation,
    AttentionBatch,
    HeadTransform,
    Kernels,
    KVCache,
    Matrix,
    SamplingMetadata,
    Storage,
    Weight,
    soft_cap,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}
ACTIVATION_GROUP = 32


class PlainWeight(Weight):
    def __init__(self, shape: tuple[int, ...], storage: Storage, device: torch.device) -> None:
        self.shape = shape
        self.data: Matrix = (
            FORMATS[storage].empty(shape, device)
            if isinstance(storage, str)
            else torch.empty(shape, dtype=storage, device=device)
        )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        matrix: Any = self.data[expert] if len(self.shape) == 3 else self.data  # of the same kind as `rows`
        matrix[start : start + rows.shape[0]].copy_(rows)


def plain(weight: Weight) -> Matrix:
    """The tensor behind a weight that was made as a `PlainWeight`."""
    assert isinstance(weight, PlainWeight)
    return weight.data


class ReferenceKernels(Kernels):
    name = "reference"

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        return PlainWeight(shape, storage if isinstance(storage, str) else self.dtype, self.device)

    def new_kv_cache(self, num_pages: int, page_size: int, kv_heads: int, head_dim: int) -> KVCache:
        keys, values = torch.empty(2, num_pages, page_size, kv_heads, head_dim, dtype=self.kv_dtype, device=self.device)
        return KVCache(keys, values, page_size)

    def _dense(self, matrix: Matrix) -> Tensor:
        return matrix if isinstance(matrix, Tensor) else matrix.dequantize().to(self.dtype)

    def _product(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        rounds = self.quantize_activations and not isinstance(matrix, Tensor)
        return F.linear(_round_to_int8(x) if rounds else x, self._dense(matrix), bias)

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        return F.embedding(ids, self._dense(plain(table)))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return self._product(x, plain(weight), bias)

    def gated_linear(self, x: Tensor, gate_up: Weight, activation: Activation) -> Tensor:
        gate, up = self.linear(x, gate_up).chunk(2, dim=-1)
        return self.activate(gate, activation) * up

    def logits(self, x: Tensor, head: Weight, out: Tensor) -> None:
        out.copy_(self.linear(x, head))

    def mix_rows(self, probabilities: Tensor, table: Weight) -> Tensor:
        return probabilities.to(self.dtype) @ self._dense(plain(table))

    def experts(
        self, x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, activation: Activation
    ) -> Tensor:
        out = torch.zeros(len(x), down.shape[1], dtype=torch.float32, device=x.device)
        for expert in topk_ids.unique().tolist():
            rows, choice = torch.where(topk_ids == expert)
            gate, up = self._product(x[rows], plain(gate_up)[expert]).chunk(2, dim=-1)
            result = self._product(self.activate(gate, activation) * up, plain(down)[expert])
            out.index_add_(0, rows, result * topk_weights[rows, choice, None])
        return out.to(x.dtype)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        normed = x.float() * torch.rsqrt(x.float().square().mean(dim=-1, keepdim=True) + eps)
        return (normed if weight is None else normed * weight).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def store_kv(
        self, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        if transform.q_norm is not None:
            q = self.rms_norm(q, transform.q_norm, transform.eps)
        if transform.k_norm is not None:
            k = self.rms_norm(k, transform.k_norm, transform.eps)
        if transform.v_norm:
            v = self.rms_norm(v, None, transform.eps)
        if transform.rotary is not None:
            angles = transform.rotary[batch.positions]
            q, k = _rotate(q, angles), _rotate(k, angles)
        if transform.q_scales is not None:
            q = q * transform.q_scales[batch.positions]
        if self.kv_cache_dtype == "fp8":
            k, v = to_fp8(k), to_fp8(v)
        if k.shape[1]:
            real = batch.slots >= 0
            cache.keys.flatten(0, 1)[batch.slots[real]] = k[real]
            cache.values.flatten(0, 1)[batch.slots[real]] = v[real]
        return q.contiguous()

    def attend(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int = 0) -> Tensor:
        out = torch.zeros_like(q)
        lo = (batch.anchors - window + 1).clamp(min=0) if window else torch.zeros_like(batch.hi)
        for request, (start, end) in enumerate(pairwise(batch.row_starts.tolist())):
            rows = start + torch.nonzero(batch.hi[start:end] > lo[start:end]).flatten()
            if not len(rows):
                continue
            seen = torch.arange(int(lo[rows].min()), int(batch.hi[rows].max()), device=q.device)
            pages, offsets = batch.pages[batch.page_starts[request] + seen // cache.page_size], seen % cache.page_size
            heads_first = (
                t.to(q.dtype).transpose(0, 1)
                for t in (q[rows], cache.keys[pages, offsets], cache.values[pages, offsets])
            )
            visible = (seen >= lo[rows, None]) & (seen < batch.hi[rows, None])
            queries, keys, values = heads_first
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
            out[rows] = attended.transpose(0, 1)
        return out.flatten(1)

    def penalize(self, logits: Tensor, counts: Tensor, slots: Tensor, repetition: Tensor) -> None:
        rows = torch.nonzero(slots >= 0).flatten()
        x, factor = logits[rows], repetition[rows, None]
        logits[rows] = torch.where(counts[slots[rows]] > 0, torch.where(x < 0, x * factor, x / factor), x)

    def logit_floor(self, logits: Tensor, sampling: SamplingMetadata, top_k: Tensor, top_p: Tensor) -> Tensor:
        ranked = logits.sort(dim=-1, descending=True).values
        vocabulary = ranked.shape[1]
        kth = ranked.gather(1, torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()[:, None] - 1)
        tempered = soft_cap(ranked, sampling.soft_cap) / sampling.temperature[:, None]
        mass = tempered.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1).cumsum(dim=-1)
        pth = ranked.gather(1, (mass < top_p[:, None]).sum(dim=-1, keepdim=True).clamp(max=vocabulary - 1))
        by_k = torch.where(top_k > 0, kth[:, 0], -torch.inf)
        return torch.where(top_p < 1, torch.maximum(by_k, pth[:, 0]), by_k)

    def reduce_vocab(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool = False) -> Tensor:
        ids = torch.arange(logits.shape[1], device=logits.device)
        best_logit, best = logits.masked_fill(ids == sampling.banned, -torch.inf).max(dim=-1, keepdim=True)
        capped = soft_cap(logits, sampling.soft_cap)
        tempered = (capped - capped.amax(dim=-1, keepdim=True)) / sampling.temperature[:, None]
        if sampling.floor is not None:
            tempered = tempered.masked_fill(logits < torch.minimum(sampling.floor[:, None], best_logit), -torch.inf)
        distribution = tempered.softmax(dim=-1)

        cdf = distribution.masked_fill(ids == sampling.banned, 0).double().cumsum(dim=-1)
        drawn = (cdf <= sampling.uniform[:, None] * cdf[:, -1:]).sum(dim=-1, keepdim=True)
        token = torch.where((sampling.uniform[:, None] >= 0) & (cdf[:, -1:] > 0), drawn, best)

        drawable = cdf[:, -1:].to(distribution.dtype)
        runner_up = distribution.masked_fill(ids == best, 0).amax(dim=-1, keepdim=True)
        stats = [
            distribution.gather(1, token),
            capped.softmax(dim=-1).gather(1, token),
            torch.special.entr(distribution).sum(dim=-1, keepdim=True),
            distribution.gather(1, best) - runner_up,
            torch.where(drawable > 0, distribution.gather(1, token) / drawable, 1),
        ]
        valid = (logits < torch.inf).all(dim=-1, keepdim=True) & best_logit.isfinite()
        if keep_probabilities:
            logits.copy_(distribution)
        return torch.cat([token.float(), best.float(), *(s.where(valid, torch.nan) for s in stats)], dim=1)


def _round_to_int8(x: Tensor) -> Tensor:
    """The values that int8 codes give, under a scale for each group of a row's columns."""
    width = x.shape[1]
    groups = F.pad(x.float(), (0, -width % ACTIVATION_GROUP)).unflatten(1, (-1, ACTIVATION_GROUP))
    scales = scale_for(groups.abs().amax(2, keepdim=True), 127)
    return ((groups / scales).round() * scales).flatten(1)[:, :width].to(x.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """x is [rows, heads, head_dim]; angles is [rows, width], cosines then sines."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
