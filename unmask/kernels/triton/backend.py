"""The kernel interface on Triton. Most unquantized linear layers and the lookups stay with PyTorch."""

from typing import Self

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.interface import (
    Activation,
    AttentionBatch,
    BranchNorms,
    HeadTransform,
    KVCache,
    RoutedRows,
    Rows,
    Sampled,
    SamplingMetadata,
    Storage,
    Weight,
)
from unmask.kernels.reference import PlainWeight, ReferenceKernels, plain
from unmask.kernels.routing import BlockRouting, Routing
from unmask.kernels.triton import attention, epilogue, experts, floor, kv, matmul, norm, penalty, sandwich, vocab
from unmask.kernels.triton.head import head_tile, sample_hidden
from unmask.kernels.triton.launch import Launcher
from unmask.kernels.triton.logprobs import score_tokens
from unmask.kernels.triton.packed import PackedBytes, PackedNVFP4
from unmask.kernels.triton.router import select_experts, select_in_blocks
from unmask.kernels.triton.tiles import target_of
from unmask.kernels.triton.weights import NATIVE_FORMATS, NativeWeight


class TritonKernels(ReferenceKernels):
    name = "triton"
    keeps_logits = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.launch = Launcher(device, target_of(device))

    def on_meta(self) -> Self:
        twin = super().on_meta()
        twin.launch = Launcher(twin.device, self.launch.target)
        return twin

    @property
    def multiplies_fp8(self) -> bool:
        return self.launch.target.capability >= NATIVE_FORMATS["fp8"].capability

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        if not isinstance(storage, str):
            return super().new_weight(shape, storage)
        if not self.quantize_activations:
            kind = PackedNVFP4 if storage == "nvfp4" else PackedBytes
            return kind(shape, self.device, self.dtype, storage, self.launch.target.run)
        if (needed := NATIVE_FORMATS[storage].capability) > (present := self.launch.target.capability):
            raise ParameterError(
                "quantize_activations",
                f"quantize_activations with {storage} weights needs a GPU of compute capability {needed / 10} or "
                f"more, and this one has {present / 10}. These weights run here without that option",
            )
        return NativeWeight(shape, self.device, self.dtype, storage)

    def linear(self, x: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
        return matmul.linear(self.launch, x, weight, bias)

    def gated_linear(self, x: Rows, gate_up: Weight, activation: Activation) -> Tensor:
        return matmul.gated_linear(self.launch, x, gate_up, activation, None)

    def gated_linear_for(self, x: Rows, gate_up: Weight, activation: Activation, consumer: Weight) -> Rows:
        return matmul.gated_linear(self.launch, x, gate_up, activation, consumer)

    def logits(self, x: Tensor, head: Weight, out: Tensor) -> None:
        if not isinstance(head, PlainWeight):
            matmul.logits(self.launch, x, head, out)
        elif self.dtype == torch.float32 or x.is_cpu:  # Only a GPU has the product of 16-bit inputs in float32.
            torch.mm(x.float(), self._dense(plain(head)).float().T, out=out)
        else:
            torch.mm(x, self._dense(plain(head)).T, out_dtype=torch.float32, out=out)

    def experts(
        self, x: Rows, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, activation: Activation
    ) -> Tensor:
        parts = experts.expert_outputs(self.launch, RoutedRows(x, gate_up, down, topk_ids, topk_weights, activation))
        out = parts.new_empty(len(parts), down.shape[1])
        epilogue.finish(self.launch, parts, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return norm.rms_norm(self.launch, x.flatten(0, -2), None, weight, eps).view(x.shape)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return norm.rms_norm(self.launch, x, residual, weight, eps)

    def add_rms_norm_for(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, consumer: Weight | None
    ) -> Rows:
        return norm.rms_norm(self.launch, x, residual, weight, eps, consumer)

    def store_kv(
        self, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        return kv.store_kv(self.launch, q, k, v, transform, cache, batch)

    def attend(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int = 0) -> Tensor:
        return attention.attend(self.launch, q, cache, batch, scale, window)

    def penalize(self, logits: Tensor, counts: Tensor, slots: Tensor, repetition: Tensor) -> None:
        penalty.penalize(self.launch, logits, counts, slots, repetition)

    def logit_floor(self, logits: Tensor, sampling: SamplingMetadata, top_k: Tensor, top_p: Tensor) -> Tensor:
        return floor.logit_floor(self.launch, logits, sampling, top_k, top_p)

    def reduce_vocab(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool = False) -> Tensor:
        return vocab.reduce_vocab(self.launch, logits, sampling, logits if keep_probabilities else None)

    def sample_logits(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool) -> Sampled:
        probabilities = torch.empty_like(logits, dtype=self.dtype) if keep_probabilities else None
        return Sampled(vocab.reduce_vocab(self.launch, logits, sampling, probabilities), probabilities)

    def sample_hidden(
        self, x: Tensor, head: Weight, scratch: Tensor, sampling: SamplingMetadata, keep_probabilities: bool
    ) -> Sampled:
        if isinstance(head, PlainWeight):
            matrix = self._dense(plain(head))
            if not (tile := head_tile(self.launch.target, x, matrix)).library:
                return sample_hidden(self.launch, x, matrix, tile, sampling, keep_probabilities)
        return super().sample_hidden(x, head, scratch, sampling, keep_probabilities)

    def score_tokens(self, logits: Tensor, rows: Tensor | None, tokens: Tensor, top: int, cap: float) -> Tensor:
        rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
        return score_tokens(self.launch, logits, rows, tokens, top, cap)

    def select_experts(self, x: Tensor, router: Weight, routing: Routing) -> tuple[Tensor, Tensor]:
        if isinstance(routing, BlockRouting):
            logits = x.new_empty(len(x), router.shape[0], dtype=torch.float32)
            self.logits(x, router, logits)
            return select_in_blocks(self.launch, logits, routing)
        if not isinstance(router, PlainWeight):  # only a checkpoint can bring a quantized router
            return super().select_experts(x, router, routing)
        return select_experts(self.launch, x, self._dense(plain(router)), routing)

    def sandwich_norm(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        next_weights: tuple[Tensor, ...],
        eps: float,
        consumers: tuple[Weight | None, ...] = (),
    ) -> tuple[Rows, ...]:
        return sandwich.sandwich(
            self.launch, x, residual, weight, next_weights, eps, consumers or (None,) * len(next_weights)
        )

    def merge_branches(
        self,
        dense: Tensor,
        routed: Tensor | RoutedRows,
        residual: Tensor,
        norms: BranchNorms,
        row_scales: Tensor,
        consumer: Weight | None = None,
    ) -> Rows:
        if isinstance(routed, RoutedRows):
            parts = experts.expert_outputs(self.launch, routed)
        else:
            parts = routed.contiguous()[:, None]
        second = parts, norms, row_scales.contiguous()
        following = (norms.following,), norms.eps, (consumer,)
        return sandwich.sandwich(self.launch, dense, residual, norms.dense, *following, second)[0]
