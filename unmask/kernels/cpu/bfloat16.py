"""The CPU kernels with bfloat16 weights, activations and KV. Each operation works in float32 and rounds its result."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor, get_num_threads

from unmask.kernels.cpu.backend import CpuKernels
from unmask.kernels.cpu.library import address, mismatch
from unmask.kernels.cpu.weights import FloatPanels
from unmask.kernels.interface import Activation, AttentionBatch, HeadTransform, KVCache, Storage, Weight


class BFloat16Kernels(CpuKernels):
    computes_in = torch.bfloat16

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        if isinstance(storage, str):
            return super().new_weight(shape, storage)
        return FloatPanels(self._c, shape, torch.bfloat16, dots=self.build == "avx512_bf16")

    def _wide(self, x: Tensor) -> Tensor:
        """A contiguous float32 copy."""
        if x.dtype is not torch.bfloat16 or not x.is_cpu:
            raise mismatch(x, "bfloat16")
        out = self._empty(*x.shape)
        x = x if x.ndim > 1 else x[None]
        x = x if x[:1].is_contiguous() else x.contiguous()  # q, k and v are read where they lie
        self._c.widen_rows(x.data_ptr(), x.stride(0), len(x), prod(x.shape[1:]), out.data_ptr(), get_num_threads())
        return out

    def _vector(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else self._wide(x)

    def _narrow(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        count = x.numel()
        out = self._empty(-(-count // 2)).view(torch.bfloat16)[:count].view(x.shape) if out is None else out
        self._c.narrow(x.data_ptr(), count, address(out, x.shape, torch.bfloat16), get_num_threads())
        return out

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        return self._narrow(super().embed(ids, table))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return self._narrow(super().linear(self._wide(x), weight, self._vector(bias)))

    def gated_linear(self, x: Tensor, gate_up: Weight, activation: Activation) -> Tensor:
        return self._narrow(super().gated_linear(self._wide(x), gate_up, activation))

    def logits(self, x: Tensor, head: Weight, out: Tensor) -> None:
        super().logits(self._wide(x), head, out)

    def mix_rows(self, probabilities: Tensor, table: Weight) -> Tensor:
        return self._narrow(super().mix_rows(probabilities, table))

    def experts(
        self, x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, activation: Activation
    ) -> Tensor:
        return self._narrow(super().experts(self._wide(x), gate_up, down, topk_ids, topk_weights, activation))

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> Tensor:
        total = self._vector(residual)
        out = super()._norm(self._wide(x), total, self._vector(weight), eps)
        if total is not None:
            self._narrow(total, residual)
        return self._narrow(out)

    def store_kv(
        self, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        transform = replace(transform, q_norm=self._vector(transform.q_norm), k_norm=self._vector(transform.k_norm))
        return self._narrow(super().store_kv(self._wide(q), self._wide(k), self._wide(v), transform, cache, batch))

    def attend(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int = 0) -> Tensor:
        return self._narrow(super().attend(self._wide(q), cache, batch, scale, window))
