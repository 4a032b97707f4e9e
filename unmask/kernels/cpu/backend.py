"""The kernel interface on the C library: each method checks its tensors, makes room for the result and calls C."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor, get_num_threads

from unmask.kernels.cpu.buffers import Buffers
from unmask.kernels.cpu.library import ACTIVATIONS, Build, address, builds, load, mismatch
from unmask.kernels.cpu.paging import batch_struct, fitting, new_cache, strided_heads
from unmask.kernels.cpu.weights import BytePanels, FloatPanels, NVFP4Panels, PanelWeight
from unmask.kernels.interface import (
    Activation,
    AttentionBatch,
    HeadTransform,
    Kernels,
    KVCache,
    SamplingMetadata,
    Score,
    Stat,
    Storage,
    Weight,
)


def _start(scratch: Tensor | None) -> int | None:
    return None if scratch is None else scratch.data_ptr()


class CpuKernels(Kernels):
    name = "cpu"
    computes_in: ClassVar[torch.dtype] = torch.float32

    def __init__(self, device: torch.device, dtype: torch.dtype, build: Build | None = None) -> None:
        if device.type != "cpu" or dtype != self.computes_in:
            raise ValueError(f"these kernels compute in {self.computes_in} on the CPU, not in {dtype} on {device}")
        super().__init__(device, dtype)
        self.build = build or builds()[-1]
        self.library = self._c = load(self.build)
        self._panel = self._c.panel_width()
        self._empty: Callable[..., Tensor] = Buffers().empty
        self._described: tuple[tuple[AttentionBatch, int, bytes], ...] = ()

    @contextmanager
    def calling(self, library: Any, empty: Callable[..., Tensor]) -> Iterator[None]:
        """Inside the block, operations call `library` in place of the C library, and allocate with `empty`."""
        before, self._c, self._empty, self._described = self._empty, library, empty, ()
        try:
            yield
        finally:
            self._c, self._empty = self.library, before

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        if storage == "nvfp4":
            return NVFP4Panels(self._c, shape, self.quantize_activations)
        if isinstance(storage, str):
            return BytePanels(self._c, shape, storage, self.quantize_activations)
        return FloatPanels(self._c, shape, storage)

    def widen(self, weight: Weight, storage: torch.dtype) -> None:
        assert isinstance(weight, FloatPanels)
        if self.dtype == storage == torch.float32 and weight.dtype != storage:
            weight.to_float32()

    def new_kv_cache(self, num_pages: int, page_size: int, kv_heads: int, head_dim: int) -> KVCache:
        return new_cache(num_pages, page_size, kv_heads, head_dim, self._panel, self.kv_dtype)

    def _panels(self, weight: Weight, dimensions: int = 2, quantized: bool = True) -> PanelWeight:
        """The weight, if it is in this build's layout and the operation can take it."""
        if not isinstance(weight, PanelWeight) or weight.panel != self._panel or len(weight.shape) != dimensions:
            raise ValueError(f"expected a weight of the CPU backend's {self.build} build with {dimensions} dimensions")
        if not quantized and not isinstance(weight, FloatPanels):
            raise ValueError("an embedding table cannot be quantized")
        return weight

    def _packed(self, rows: int, floats: int) -> Tensor | None:
        """Scratch memory for the input rows, once rounded for the CPU's dot-product instructions. None if unneeded."""
        return self._empty(rows * floats) if floats else None

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        w, ids, rows = self._panels(table, quantized=False), ids.contiguous(), ids.shape[0]
        out = self._empty(rows, w.inputs)
        if not self._c.embed(w.struct, address(ids, (rows,), torch.int32), rows, out.data_ptr(), get_num_threads()):
            raise IndexError(f"a token id is outside the table of {w.outputs} rows")
        return out

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        w, x, rows = self._panels(weight), x.contiguous(), x.shape[0]
        out, packed = self._empty(rows, w.outputs), self._packed(rows, w.packed_floats)
        source, added = address(x, (rows, w.inputs)), address(bias, (w.outputs,))
        self._c.linear(w.struct, source, rows, added, _start(packed), out.data_ptr(), get_num_threads())
        return out

    def gated_linear(self, x: Tensor, gate_up: Weight, activation: Activation) -> Tensor:
        w, x, rows = self._panels(gate_up), x.contiguous(), x.shape[0]
        if w.outputs % 2:
            raise ValueError(f"{w.outputs} rows do not split into a gate and an up half")
        out, packed = self._empty(rows, w.outputs // 2), self._packed(rows, w.packed_floats)
        inputs = w.struct, address(x, (rows, w.inputs)), rows, ACTIVATIONS[activation]
        self._c.gated_linear(*inputs, _start(packed), out.data_ptr(), get_num_threads())
        return out

    def logits(self, x: Tensor, head: Weight, out: Tensor) -> None:
        w, x, rows = self._panels(head), x.contiguous(), x.shape[0]
        source, target = address(x, (rows, w.inputs)), address(out, (rows, w.outputs))
        packed = self._packed(rows, w.packed_floats)
        self._c.linear(w.struct, source, rows, None, _start(packed), target, get_num_threads())

    def mix_rows(self, probabilities: Tensor, table: Weight) -> Tensor:
        w, x, rows = self._panels(table, quantized=False), probabilities.contiguous(), probabilities.shape[0]
        out = self._empty(rows, w.inputs)
        self._c.mix_rows(w.struct, address(x, (rows, w.outputs)), rows, out.data_ptr(), get_num_threads())
        return out

    def experts(
        self, x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, activation: Activation
    ) -> Tensor:
        first, second = self._panels(gate_up, dimensions=3), self._panels(down, dimensions=3)
        if first.experts != second.experts or first.outputs != 2 * second.inputs:
            raise ValueError(f"experts of {list(gate_up.shape)} do not feed experts of {list(down.shape)}")
        x, topk_ids, topk_weights = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
        rows, k = topk_ids.shape
        hidden, order = self._empty(rows * k, second.inputs), self._empty(rows * k + first.experts + 2)
        out = self._empty(rows, second.outputs)
        packed = self._packed(rows * k, max(first.packed_floats, second.packed_floats))
        inputs = first.struct, second.struct, address(x, (rows, first.inputs)), rows
        routing = address(topk_ids, (rows, k), torch.int64), address(topk_weights, (rows, k)), k
        outputs = hidden.data_ptr(), order.data_ptr(), _start(packed), out.data_ptr()
        if not self._c.experts(*inputs, *routing, ACTIVATIONS[activation], *outputs, get_num_threads()):
            raise IndexError(f"a chosen expert is outside the {first.experts} that there are")
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        wide, out = x.float().contiguous(), self._empty(x.numel())
        self._c.activate(address(wide, x.shape), x.numel(), ACTIVATIONS[activation], out.data_ptr(), get_num_threads())
        return out.view(x.shape).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return self._norm(x, residual, weight, eps)

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> Tensor:
        x, shape = x.contiguous(), x.shape
        width, out = shape[-1], self._empty(*shape)
        inputs = address(x, shape), address(residual, shape), address(weight, (width,))
        self._c.rms_norm(*inputs, x.numel() // width, width, eps, out.data_ptr(), get_num_threads())
        return out

    def _describe(self, batch: AttentionBatch, rows: int) -> bytes:
        """The batch as a C struct. The last two are remembered, since a forward has one for each kind of layer."""
        for known, known_rows, struct in self._described:
            if known is batch and known_rows == rows:
                return struct
        struct = batch_struct(batch, rows)
        self._described = ((batch, rows, struct), *self._described[:1])
        return struct

    def store_kv(
        self, q: Tensor, k: Tensor, v: Tensor, transform: HeadTransform, cache: KVCache, batch: AttentionBatch
    ) -> Tensor:
        rows, heads, dim = q.shape
        positions, width = (0, 0) if transform.rotary is None else transform.rotary.shape
        if width > dim or width % 2:
            raise ValueError(f"a rotation of {width} dimensions does not fit heads of {dim}")
        cache, out = fitting(cache, self._panel, heads, dim), self._empty(rows, heads, dim)
        target, kv_heads = (cache.struct, cache.heads) if k.shape[1] else (cache.headless, 0)
        paging, kv_shape = (target, self._describe(batch, rows)), (rows, kv_heads, dim)
        inputs = *strided_heads(q, (rows, heads, dim)), *strided_heads(k, kv_shape), *strided_heads(v, kv_shape), heads
        rotary = address(transform.rotary, (positions, width)), positions, width
        norms = address(transform.q_norm, (dim,)), address(transform.k_norm, (dim,)), transform.v_norm, transform.eps
        if not self._c.store_kv(*paging, *inputs, *rotary, *norms, out.data_ptr(), get_num_threads()):
            raise IndexError("a slot is outside the KV cache, or a position outside the rotary table")
        if transform.q_scales is not None:
            out *= transform.q_scales.index_select(0, batch.positions)
        return out

    def attend(self, q: Tensor, cache: KVCache, batch: AttentionBatch, scale: float, window: int = 0) -> Tensor:
        q, (rows, heads, dim) = q.contiguous(), q.shape
        out = self._empty(rows, heads * dim)
        cache = fitting(cache, self._panel, heads, dim)
        inputs = cache.struct, self._describe(batch, rows), address(q, (rows, heads, dim))
        if not self._c.attend(*inputs, heads, scale, window, out.data_ptr(), get_num_threads()):
            raise IndexError("a request's rows are outside the batch, or its pages outside the table or the KV cache")
        return out

    def penalize(self, logits: Tensor, counts: Tensor, slots: Tensor, repetition: Tensor) -> None:
        (rows, vocabulary), slots, repetition = logits.shape, slots.contiguous(), repetition.contiguous()
        table = address(counts, (len(counts), vocabulary), torch.int32), len(counts)
        settings = address(slots, (rows,), torch.int32), address(repetition, (rows,))
        if not self._c.penalize(address(logits, logits.shape), rows, vocabulary, *table, *settings, get_num_threads()):
            raise IndexError(f"a slot is outside the {len(counts)} that have counts")

    def logit_floor(self, logits: Tensor, sampling: SamplingMetadata, top_k: Tensor, top_p: Tensor) -> Tensor:
        (rows, vocabulary), threads = logits.shape, get_num_threads()
        logits, temperature, top_k, top_p = (t.contiguous() for t in (logits, sampling.temperature, top_k, top_p))
        scratch, out = self._empty(threads, self._c.vocabulary_scratch(vocabulary)), self._empty(rows)
        inputs = address(logits, (rows, vocabulary)), rows, vocabulary, address(temperature, (rows,)), sampling.soft_cap
        filters = address(top_k, (rows,)), address(top_p, (rows,))
        self._c.logit_floor(*inputs, *filters, scratch.data_ptr(), out.data_ptr(), threads)
        return out

    def reduce_vocab(self, logits: Tensor, sampling: SamplingMetadata, keep_probabilities: bool = False) -> Tensor:
        (rows, vocabulary), threads = logits.shape, get_num_threads()
        temperature, uniform = sampling.temperature.contiguous(), sampling.uniform.contiguous()
        floor = None if sampling.floor is None else sampling.floor.contiguous()
        scratch, out = self._empty(threads, self._c.vocabulary_scratch(vocabulary)), self._empty(rows, len(Stat))
        inputs = address(logits, (rows, vocabulary)), rows, vocabulary, address(temperature, (rows,)), sampling.soft_cap
        picks = address(uniform, (rows,)), address(floor, (rows,)), sampling.banned
        self._c.reduce_vocab(*inputs, *picks, keep_probabilities, scratch.data_ptr(), out.data_ptr(), threads)
        return out

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        self._c.cap_logits(address(logits, logits.shape), *logits.shape, cap, get_num_threads())

    def score_tokens(self, logits: Tensor, rows: Tensor | None, tokens: Tensor, top: int, cap: float) -> Tensor:
        logits, tokens = logits.contiguous() if rows is None else logits[rows], tokens.contiguous()
        count, vocabulary = logits.shape
        inputs = address(logits, (count, vocabulary)), count, vocabulary, address(tokens, (count,), torch.int64)
        out = self._empty(count, len(Score) + 2 * top)
        if not self._c.score_tokens(*inputs, top, cap, out.data_ptr(), get_num_threads()):
            raise IndexError(f"a token, or the number of likeliest ones, is outside the vocabulary of {vocabulary}")
        return out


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
