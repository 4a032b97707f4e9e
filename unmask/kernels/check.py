"""Checks every kernel of a backend on a table of cases, against the reference on the CPU.

A case is a function that yields calls, each as a kernel's name and its arguments.
"""

from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any, get_args

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.formats import FORMATS
from unmask.kernels.interface import (
    Activation,
    AttentionBatch,
    BranchNorms,
    HeadTransform,
    Kernels,
    RoutedRows,
    SamplingMetadata,
    Storage,
)
from unmask.kernels.lockstep import Call, Finding, Lockstep, require
from unmask.kernels.routing import GroupedRouting, SoftmaxRouting

Calls = Iterator[tuple[Any, ...]]

GPU_HEAD_ROWS = 72  # a product that writes no logits starts at 65
BANNED = 7
_DENSE = (torch.bfloat16, torch.float16, torch.float32)
_passed: set[Hashable] = set()


def check_kernels(kernels: Kernels, quick: bool = False) -> Iterator[Finding]:
    """Yields a finding for each call, one kernel after another. `quick` runs only one small case of each kind."""
    storages: list[Storage] = [*(name for name in FORMATS if _can_store(kernels, name)), *_DENSE]
    sizes = (5, 128), (1, 1024), (150, 208)
    table: dict[Callable[..., Calls], list[tuple[Any, ...]]] = {  # the arguments of each function's cases
        _tables: [(storage,) for storage in _DENSE],
        _products: [(storage, *size) for storage in storages for size in sizes],
        _elementwise: [(576, True), (2816, False)],
        _routers: [(128, 0), (24, 4)],
        _attention: [(64, 4, 20), (32, 4, 0, False), (128, 1, 0, True, True), (256, 32, 20), (512, 32, 0)],
        _sampling: [(4173, 30.0, 4), (4173, 0.0, 136), (40_000, 30.0, 136), (37, 0.0, 136)],
    }
    for case, settings in table.items():
        findings = [each for setting in settings[: 1 if quick else None] for each in _run(kernels, case, *setting)]
        yield from sorted(findings, key=attrgetter("kernel"))


def require_sound(kernels: Kernels) -> None:
    """The quick check, once per process for each backend and its settings. Refuses a backend that fails it."""
    key = type(kernels), kernels.device, kernels.dtype, kernels.quantize_activations, kernels.kv_cache_dtype
    if key not in _passed:
        require(kernels, check_kernels(kernels, quick=True))
        _passed.add(key)


def require_sound_at_vocabulary(kernels: Kernels, vocabulary: int, soft_cap: float) -> None:
    """Checks the kernels that work on logits."""
    rows = 4 if kernels.device.type == "cpu" else GPU_HEAD_ROWS
    require(kernels, _run(kernels, _sampling, max(vocabulary, 32), soft_cap, rows))


@torch.inference_mode()
def launch_at_vocabulary(kernels: Kernels, vocabulary: int, soft_cap: float) -> None:
    """Makes a GPU's calls of `require_sound_at_vocabulary` and reads no result, so it also runs on the meta device."""
    for name, *arguments in _sampling(_Inputs(kernels), max(vocabulary, 32), soft_cap, GPU_HEAD_ROWS):
        getattr(kernels, name)(*arguments)


@torch.inference_mode()
def _run(kernels: Kernels, case: Callable[..., Calls], *setting: object) -> list[Finding]:
    make = _Inputs(kernels, torch.device("cpu"))
    return [make.compare(Call(name, tuple(arguments)))[1] for name, *arguments in case(make, *setting)]


def _can_store(kernels: Kernels, format: str) -> bool:
    try:
        kernels.new_weight((16, 16), format)
    except ParameterError:
        return False
    return True


class _Inputs(Lockstep):
    """Makes a case's arguments, which are the same on every device."""

    near_ties = False  # the cases leave none

    def __init__(self, backend: Kernels, device: torch.device | None = None) -> None:
        super().__init__(backend, device)
        self._draws = torch.Generator().manual_seed(1)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._draws).to(self.backend.device)

    def random(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self.backend.dtype)

    def tensor(self, values: list[int] | list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.backend.device)


def _tables(make: _Inputs, storage: Storage) -> Calls:
    table = make.new_weight((203, 64), storage)
    yield "embed", make.tensor([0, 202, 17, 17], torch.int32), table
    yield "mix_rows", (3 * make.floats(5, 203)).softmax(-1), table


def _products(make: _Inputs, storage: Storage, rows: int, width: int) -> Calls:
    x, gate_up = make.random(rows, width), make.new_weight((160, width), storage)
    yield "linear", x, make.new_weight((136, width), storage), make.random(136)
    for head in dict.fromkeys((storage, torch.bfloat16)):  # so the quick check has most checkpoints' type too
        yield "logits", x, make.new_weight((203, width), head), make.floats(rows, 203)
    yield "gated_linear", x, gate_up, "silu"
    yield "gated_linear_for", x, gate_up, "silu", make.new_weight((48, 80), storage)
    yield "add_rms_norm_for", x, make.random(rows, width), make.random(width), 1e-6, gate_up

    experts = make.new_weight((4, 128, width), storage), make.new_weight((4, width, 64), storage)
    scores, topk_ids = make.floats(rows, 4).topk(2)
    routed = RoutedRows(x, *experts, topk_ids, scores.softmax(-1), "gelu_tanh")
    yield "experts", *routed.arguments
    (dense, residual), (first, second, both, following) = make.random(2, rows, width), make.random(4, width)
    norms = BranchNorms(first, second, both, following, 1e-6)
    yield "merge_branches", dense, routed, residual, norms, make.random(rows)


def _elementwise(make: _Inputs, width: int, weighted: bool) -> Calls:
    x, (weight, *following) = 4 * make.random(5, width), make.random(4, width)
    yield "rms_norm", x, weight if weighted else None, 1e-6
    yield "add_rms_norm", x, make.random(5, width), weight if weighted else None, 1e-6
    yield "sandwich_norm", x, make.random(5, width), weight, tuple(following), 1e-6
    for activation in get_args(Activation):
        yield "activate", make.random(3, 50), activation


def _routers(make: _Inputs, experts: int, groups: int) -> Calls:
    """The logits are exact in any type and a quarter apart, so that rounding cannot change the choice."""
    dtype, vector = make.backend.dtype, make.floats(experts)
    router = make.new_weight((experts, experts), dtype, torch.eye(experts).roll(1, 0))
    x = (make.floats(19, experts).argsort().to(dtype) - experts + 8) / 4
    routing = GroupedRouting(4, vector, groups, 2, 2.5) if groups else SoftmaxRouting(4, True, 0.5, vector)
    yield "select_experts", x, router, routing


def _attention(make: _Inputs, head_dim: int, rows: int, window: int, normed: bool = True, apart: bool = False) -> Calls:
    """Two requests on scattered pages, in blocks of 4, and a row of padding. Then each one's last `rows` run again.

    A cache's layout is its backend's, so only attention can show what was stored. With `apart`, the queries get a call
    of their own, as in a model's last layer.
    """
    lengths, page_size, tables = (72, 36), 16, ([7, 2, 5, 0, 8], [3, 6, 1])
    cache, angles = make.new_kv_cache(window, 9, page_size, 2, head_dim), make.floats(max(lengths), head_dim // 2)
    norms = (make.random(head_dim), make.random(head_dim)) if normed else (None, None)
    transform = HeadTransform(torch.cat([angles.cos(), angles.sin()], dim=1), norms[0], norms[1], v_norm=normed)
    for counts in (lengths, (rows, rows)):
        own = [(tables[r], p) for r, length in enumerate(lengths) for p in range(length - counts[r], length)]
        positions = [*(p for _, p in own), 0]
        slots = [*(table[p // page_size] * page_size + p % page_size for table, p in own), -1]
        hi = [*(p // 4 * 4 + 4 for _, p in own), 0]
        paging = [0, counts[0], len(own), len(own) + 1], [0, len(tables[0]), 0], [*tables[0], *tables[1]]
        columns: list[Any] = [make.tensor(v, torch.int32) for v in (positions, slots, hi, positions, *paging)]
        batch = AttentionBatch(*columns)
        q, k, v = make.random(len(slots), 8, head_dim).split_with_sizes([4, 2, 2], 1)
        none = q[:, :0]
        for heads in [(none, k, v), (q, none, none)] if apart else [(q, k, v)]:
            yield "store_kv", *heads, transform, cache, batch
        yield "attend", q.contiguous(), cache, batch, head_dim**-0.5, window


def _sampling(make: _Inputs, vocabulary: int, soft_cap: float, head_rows: int) -> Calls:
    logits = 8 * make.floats(4, vocabulary)
    logits[0, BANNED] = logits[0].max() + 1
    logits[2] /= 8  # A flat row's floor is searched for another way.
    counts, slots = make.floats(3, vocabulary).abs().int(), make.tensor([2, 2, -1, 0], torch.int32)
    yield "penalize", logits.clone(), counts, slots, make.tensor([1.3, 0.5, 3, 2])
    rows = make.tensor([3, 0, 1], torch.int64)
    tokens = logits[rows].topk(20).indices[:, ::9].diagonal()  # of ranks 1, 10 and 19
    yield "score_tokens", logits, rows, tokens, 5, soft_cap
    if soft_cap:
        yield "cap_logits", logits.clone(), soft_cap

    for cap in {soft_cap, 0.0}:  # some logits processors need the cap applied before them
        yield "logit_floor", logits, _draws(make, 4, cap), make.tensor([0, 5, 0, 20]), make.tensor([1, 1, 0.5, 0.8])
        for floor in (None, logits.topk(30).values[:, -1].contiguous()):
            yield "reduce_vocab", logits.clone(), _draws(make, 4, cap, floor), True
        yield "sample_logits", logits.clone(), _draws(make, 4, cap), True

    # Here a logit is the sum of two integers under 128, over 4. Any type holds it, so rounding cannot move a draw.
    width, kernels = 336, make.backend  # more than the loads that a product has in flight
    x = (torch.eye(head_rows, width) + torch.eye(width)[-head_rows:]).to(kernels.device, kernels.dtype)
    head = make.new_weight((vocabulary, width), kernels.dtype, (16 * make.floats(1031, width)).round() / 4)
    scratch = logits.new_empty(head_rows, vocabulary)
    for keep_probabilities in (False, True):
        yield "sample_hidden", x, head, scratch, _draws(make, head_rows, soft_cap), keep_probabilities


def _draws(make: _Inputs, rows: int, soft_cap: float, floor: Tensor | None = None) -> SamplingMetadata:
    """The second and the fourth row draw their tokens, and the others take the best."""
    temperature, uniform = [1, 0.5, 1, 1.5] * (rows // 4), [-1, 0.3, -1, 0.8] + [-1] * (rows - 4)
    return SamplingMetadata(make.tensor(temperature), make.tensor(uniform), floor, BANNED, soft_cap)
