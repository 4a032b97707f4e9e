"""Checks every kernel of a backend, on its device, against the reference in float32 on the CPU."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.formats import all_formats, format_named
from unmask.kernels.interface import (
    Activation,
    AttentionBatch,
    BranchNorms,
    HeadTransform,
    Kernels,
    Matrix,
    RoutedRows,
    Sampled,
    SamplingMetadata,
    Score,
    Stat,
    Storage,
    Weight,
)
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.routing import GroupedRouting, SoftmaxRouting

# Of a result's largest magnitude.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_IN_FLOAT32 = ("penalize", "logit_floor", "reduce_vocab", "score_tokens", "cap_logits")  # in any backend
# The reference rounds neither activations nor KV, and a faulty kernel is off by about 1.
ROUNDED_ACTIVATIONS_TOLERANCE, ROUNDED_KV_TOLERANCE = 0.35, 0.15

_passed: set[Hashable] = set()


@dataclass(frozen=True, slots=True)
class Finding:
    kernel: str  # a method of `Kernels`
    case: str
    error: float  # the largest difference, as a share of the result's largest magnitude
    fault: str | None  # None if it passed


def check_kernels(kernels: Kernels, quick: bool = False) -> Iterator[Finding]:
    """`quick` runs one small case of each kernel."""
    for kernel, (_, settings) in _CASES.items():
        usable = [setting for setting in settings if _can_store(kernels, setting.get("storage"))]
        yield from (_check(kernels, kernel, setting) for setting in usable[: 1 if quick else None])


def require_sound(kernels: Kernels) -> None:
    """The quick check, once per process for each backend and its settings. Refuses a backend that fails it."""
    key = type(kernels), kernels.device, kernels.dtype, kernels.quantize_activations, kernels.kv_cache_dtype
    if key not in _passed:
        _require(kernels, check_kernels(kernels, quick=True))
        _passed.add(key)


def require_sound_at_vocabulary(kernels: Kernels, vocabulary: int, soft_cap: float) -> None:
    """Checks the kernels that work on logits."""
    _require(kernels, (_check(kernels, *case) for case in _vocabulary_cases(kernels, vocabulary, soft_cap)))


@torch.inference_mode()
def launch_at_vocabulary(kernels: Kernels, vocabulary: int, soft_cap: float) -> None:
    """Makes the calls of `require_sound_at_vocabulary` and reads no result, so it also runs on the meta device."""
    for kernel, setting in _vocabulary_cases(kernels, vocabulary, soft_cap):
        _CASES[kernel][0](_Side(kernels, kernels.dtype), **setting)


def _vocabulary_cases(kernels: Kernels, vocabulary: int, soft_cap: float) -> list[tuple[str, dict[str, object]]]:
    size: dict[str, object] = {"vocabulary": max(vocabulary, 32)}
    cases = [("penalize", size)]
    for cap in {soft_cap, 0.0}:  # some logits processors need the cap applied before them
        cases.append(("logit_floor", size | {"soft_cap": cap}))
        cases += [("reduce_vocab", size | {"soft_cap": cap, "floored": floored}) for floored in (False, True)]
    cases += [("sample_logits", size | {"soft_cap": cap}) for cap in {soft_cap, 0.0}]
    cases.append(("score_tokens", size | {"soft_cap": soft_cap}))
    if soft_cap:
        cases.append(("cap_logits", size | {"soft_cap": soft_cap}))
    for keep in (False, True):  # On a GPU, a product that writes no logits starts at 65 rows.
        rows = 4 if kernels.device.type == "cpu" else 72
        cases.append(("sample_hidden", size | {"soft_cap": soft_cap, "rows": rows, "keep_probabilities": keep}))
    return cases


def refusal(kernels: Kernels, kernel: str, fault: str) -> ParameterError:
    return ParameterError(
        "backend",
        f"the {kernels.name} backend's {kernel} failed its check on {kernels.device}: {fault}. "
        "`unmask doctor` checks every kernel, and backend='reference' does without them",
    )


def tolerance(kernels: Kernels, kernel: str, quantized: bool) -> float:
    """The largest error that rounding explains. `quantized` says whether the call has a quantized weight."""
    if quantized and kernels.quantize_activations:
        return ROUNDED_ACTIVATIONS_TOLERANCE
    if kernel in ("store_kv", "attend") and kernels.kv_cache_dtype != "auto":
        return ROUNDED_KV_TOLERANCE
    return TOLERANCE[torch.float32 if kernel in _IN_FLOAT32 else kernels.dtype]


def random_rows(shape: tuple[int, int], storage: Storage, rounding: torch.dtype, generator: torch.Generator) -> Matrix:
    """Of a weight that keeps its input's magnitude. The type `rounding` holds the unquantized values exactly."""
    rows = (torch.randn(shape, generator=generator, device=generator.device) * shape[1] ** -0.5).to(rounding)
    if isinstance(storage, str):
        return format_named(storage).quantize(rows, rows.abs().amax(1), rows.abs().max())
    return rows.to(storage)


def _can_store(kernels: Kernels, storage: object) -> bool:
    try:
        if isinstance(storage, str):
            kernels.require(format_named(storage))
    except ParameterError:
        return False
    return True


@torch.inference_mode()
def _check(kernels: Kernels, kernel: str, setting: Mapping[str, object]) -> Finding:
    run, allowed = _CASES[kernel][0], tolerance(kernels, kernel, isinstance(setting.get("storage"), str))
    expected = run(_Side(ReferenceKernels(torch.device("cpu"), torch.float32), kernels.dtype), **setting)
    try:
        actual = [result.cpu() for result in run(_Side(kernels, kernels.dtype), **setting)]
        error = max(largest_error(*pair) for pair in zip(actual, expected, strict=True))
        fault = None if error <= allowed else f"off by {error:.2g}, where {allowed:g} is allowed"
    except ParameterError as raised:  # the compiler's failure, in words for the user
        error, fault = torch.inf, str(raised)
    except Exception as raised:  # noqa: BLE001 - drivers raise types of their own
        error, fault = torch.inf, f"raised {type(raised).__name__}: {raised}"
    case = ", ".join(f"{name} {value}".replace("torch.", "") for name, value in setting.items())
    return Finding(kernel, case, error, fault)


def _require(kernels: Kernels, findings: Iterator[Finding]) -> None:
    for finding in findings:
        if finding.fault:
            raise refusal(kernels, finding.kernel, finding.fault)


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """As a share of the largest magnitude that was expected."""
    if actual.shape != expected.shape:
        return torch.inf
    if torch.equal(actual.to(expected.dtype), expected):
        return 0.0
    if not expected.is_floating_point():
        return torch.inf
    difference = (actual.float() - expected).masked_fill(actual == expected, 0).abs()
    return float(difference.nan_to_num(torch.inf, torch.inf).max() / expected[expected.isfinite()].abs().max())


class _Side:
    """One side of a comparison. Both draw the same inputs, which the type under test holds exactly."""

    def __init__(self, kernels: Kernels, rounding: torch.dtype) -> None:
        self.kernels = kernels
        self._rounding = rounding
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.kernels.device)

    def random(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self._rounding).to(self.kernels.dtype)

    def tensor(self, values: list[int] | list[float], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.kernels.device)

    def weight(self, storage: Storage, *shape: int) -> Weight:
        weight = self.kernels.new_weight(shape, storage)
        for expert in range(shape[0] if len(shape) == 3 else 1):
            weight.write(0, random_rows((shape[-2], shape[-1]), storage, self._rounding, self._generator), expert)
        return weight


def _embed(side: _Side, storage: Storage) -> list[Tensor]:
    return [side.kernels.embed(side.tensor([0, 99, 17, 17], torch.int32), side.weight(storage, 100, 64))]


def _linear(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    return [side.kernels.linear(side.random(rows, width), side.weight(storage, 136, width), side.random(136))]


def _gated_linear(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    return [side.kernels.gated_linear(side.random(rows, width), side.weight(storage, 160, width), "silu")]


def _mlp(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    """A norm and a gate, whose results only their consumers can read."""
    kernels, gate_up, down = side.kernels, side.weight(storage, 160, width), side.weight(storage, 48, 80)
    normed = kernels.add_rms_norm_for(
        side.random(rows, width), side.random(rows, width), side.random(width), 1e-6, gate_up
    )
    return [kernels.linear(kernels.gated_linear_for(normed, gate_up, "silu", down), down)]


def _logits(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    out = side.floats(rows, 203)
    side.kernels.logits(side.random(rows, width), side.weight(storage, 203, width), out)
    return [out]


def _mix_rows(side: _Side, storage: Storage) -> list[Tensor]:
    return [side.kernels.mix_rows((3 * side.floats(5, 203)).softmax(-1), side.weight(storage, 203, 64))]


def _routed(side: _Side, storage: Storage, rows: int, width: int) -> RoutedRows:
    gate_up, down = side.weight(storage, 4, 128, width), side.weight(storage, 4, width, 64)
    scores, topk_ids = side.floats(rows, 4).topk(2)
    return RoutedRows(side.random(rows, width), gate_up, down, topk_ids, scores.softmax(-1), "gelu_tanh")


def _experts(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    return [side.kernels.experts(*_routed(side, storage, rows, width).arguments)]


def _select_experts(side: _Side, experts: int, groups: int) -> list[Tensor]:
    """The logits are exact in any type and a quarter apart, so that rounding cannot change the choice."""
    router, vector = side.kernels.new_weight((experts, experts), side.kernels.dtype), side.floats(experts)
    router.write(0, torch.eye(experts).roll(1, 0))
    x = (side.floats(19, experts).argsort().to(side.kernels.dtype) - experts + 8) / 4
    routing = GroupedRouting(4, vector, groups, 2, 2.5) if groups else SoftmaxRouting(4, True, 0.5, vector)
    return list(side.kernels.select_experts(x, router, routing))


def _sandwich_norm(side: _Side, width: int) -> list[Tensor]:
    (x, residual), (weight, *following) = side.random(2, 5, width), side.random(4, width)
    return [*side.kernels.sandwich_norm(4 * x, residual, weight, tuple(following), 1e-6), residual]


def _merge_branches(side: _Side, storage: Storage, rows: int, width: int) -> list[Tensor]:
    (dense, residual), (first, second, both, following) = side.random(2, rows, width), side.random(4, width)
    routed, norms = _routed(side, storage, rows, width), BranchNorms(first, second, both, following, 1e-6)
    return [side.kernels.merge_branches(dense, routed, residual, norms, side.random(rows)), residual]


def _activate(side: _Side, activation: Activation) -> list[Tensor]:
    return [side.kernels.activate(side.random(3, 50), activation)]


def _rms_norm(side: _Side, width: int, weighted: bool) -> list[Tensor]:
    return [side.kernels.rms_norm(side.random(5, width) * 4, side.random(width) if weighted else None, 1e-6)]


def _add_rms_norm(side: _Side, width: int, weighted: bool) -> list[Tensor]:
    x, residual, weight = side.random(5, width), side.random(5, width), side.random(width) if weighted else None
    return [side.kernels.add_rms_norm(x, residual, weight, 1e-6), residual]


def _attention(side: _Side, head_dim: int, rows: int, window: int = 0, normed: bool = True) -> list[Tensor]:
    """Two requests on scattered pages, in blocks of 4, and a row of padding. Then each one's last `rows` run again.

    A cache's layout is its backend's, so only attention can show what was stored.
    """
    kernels, lengths, page_size, tables = side.kernels, (72, 36), 16, ([7, 2, 5, 0, 8], [3, 6, 1])
    cache = kernels.new_kv_cache(9, page_size, 2, head_dim)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    angles = side.floats(max(lengths), head_dim // 2)
    norms = (side.random(head_dim), side.random(head_dim)) if normed else (None, None)
    transform = HeadTransform(torch.cat([angles.cos(), angles.sin()], dim=1), norms[0], norms[1], v_norm=normed)
    results = []
    for counts in (lengths, (rows, rows)):
        own = [(tables[r], p) for r, length in enumerate(lengths) for p in range(length - counts[r], length)]
        positions = [*(p for _, p in own), 0]
        slots = [*(table[p // page_size] * page_size + p % page_size for table, p in own), -1]
        hi = [*(p // 4 * 4 + 4 for _, p in own), 0]
        paging = [0, counts[0], len(own), len(own) + 1], [0, len(tables[0]), 0], [*tables[0], *tables[1]]
        columns: list[Any] = [side.tensor(v, torch.int32) for v in (positions, slots, hi, positions, *paging)]
        batch = AttentionBatch(*columns)
        q, k, v = side.random(len(slots), 8, head_dim).split_with_sizes([4, 2, 2], 1)
        q = kernels.store_kv(q, k, v, transform, cache, batch)
        results += [q[:-1], kernels.attend(q, cache, batch, head_dim**-0.5, window)]
    return results


def _penalize(side: _Side, vocabulary: int) -> list[Tensor]:
    logits, counts = side.floats(4, vocabulary), side.floats(3, vocabulary).abs().int()
    side.kernels.penalize(logits, counts, side.tensor([2, 2, -1, 0], torch.int32), side.tensor([1.3, 0.5, 3, 2]))
    return [logits]


def _draws(side: _Side, soft_cap: float, floor: Tensor | None = None) -> SamplingMetadata:
    return SamplingMetadata(side.tensor([1, 0.5, 1.5, 1]), side.tensor([-1, 0.3, 0.8, 0.55]), floor, 7, soft_cap)


def _logit_floor(side: _Side, vocabulary: int, soft_cap: float) -> list[Tensor]:
    top_k, top_p = side.tensor([0, 5, 0, 20]), side.tensor([1, 1, 0.5, 0.8])
    logits = side.floats(4, vocabulary) * side.tensor([8, 8, 1, 8])[:, None]  # A flat row is searched another way.
    return [side.kernels.logit_floor(logits, _draws(side, soft_cap), top_k, top_p)]


def _reduce_vocab(side: _Side, vocabulary: int, soft_cap: float, floored: bool) -> list[Tensor]:
    logits = 8 * side.floats(4, vocabulary)
    logits[0, 7] = logits[0].max() + 1  # the banned token
    floor = logits.topk(30).values[:, -1].contiguous() if floored else None
    stats = side.kernels.reduce_vocab(logits, _draws(side, soft_cap, floor), keep_probabilities=True)
    return _parts(Sampled(stats, logits))


def _parts(sampled: Sampled) -> list[Tensor]:
    stats, probabilities = sampled
    kept = [] if probabilities is None else [probabilities]
    return [stats[:, : Stat.PROBABILITY].long(), *stats[:, Stat.PROBABILITY :].T, *kept]


def _sample_logits(side: _Side, vocabulary: int, soft_cap: float) -> list[Tensor]:
    return _parts(side.kernels.sample_logits(8 * side.floats(4, vocabulary), _draws(side, soft_cap), True))


def _sample_hidden(side: _Side, vocabulary: int, soft_cap: float, rows: int, keep_probabilities: bool) -> list[Tensor]:
    """A logit is the sum of two integers under 128, over 4. Any type holds it, so rounding cannot move a draw."""
    kernels, width = side.kernels, 336  # more than the loads that a product has in flight
    x = (torch.eye(rows, width) + torch.eye(width)[-rows:]).to(kernels.device, kernels.dtype)
    head, block = kernels.new_weight((vocabulary, width), kernels.dtype), (16 * side.floats(1031, width)).round() / 4
    for start in range(0, vocabulary, len(block)):
        head.write(start, block.roll(start, 1)[: vocabulary - start])
    temperature, uniform = side.tensor([1, 0.5, 1.5, 1] * (rows // 4)), side.tensor([0.3, 0.8] + [-1] * (rows - 2))
    sampling = SamplingMetadata(temperature, uniform, None, 7, soft_cap)
    return _parts(kernels.sample_hidden(x, head, temperature.new_empty(rows, vocabulary), sampling, keep_probabilities))


def _score_tokens(side: _Side, vocabulary: int, soft_cap: float) -> list[Tensor]:
    logits, rows, top = 8 * side.floats(4, vocabulary), side.tensor([3, 0, 1], torch.int64), 5
    tokens = logits[rows].topk(20).indices[:, ::9].diagonal()  # of ranks 1, 10 and 19
    scores = side.kernels.score_tokens(logits, rows, tokens, top, soft_cap)
    exact = [Score.TOKEN, Score.RANK, *range(len(Score), len(Score) + top)]
    return [scores[:, exact].long(), scores[:, Score.LOGPROB], scores[:, -top:]]


def _cap_logits(side: _Side, vocabulary: int, soft_cap: float) -> list[Tensor]:
    logits = soft_cap * side.floats(4, vocabulary)
    side.kernels.cap_logits(logits, soft_cap)
    return [logits]


_Settings = list[dict[str, object]]
_DENSE = (torch.bfloat16, torch.float16, torch.float32)
_TABLES: _Settings = [{"storage": storage} for storage in _DENSE]
_SIZES: _Settings = [{"rows": rows, "width": width} for rows, width in ((5, 128), (1, 1024), (150, 208))]
_QUANTIZED: _Settings = [{"storage": name, **size} for name in all_formats() for size in _SIZES]
_UNQUANTIZED = [table | size for table in _TABLES for size in _SIZES]
_MATMULS = _QUANTIZED + _UNQUANTIZED
_NORMS: _Settings = [{"width": 576, "weighted": True}, {"width": 2816, "weighted": False}]
_STORES: _Settings = [{"head_dim": 64, "rows": 4}, {"head_dim": 32, "rows": 4, "normed": False}]
_HEADS: _Settings = [
    {"head_dim": size, "rows": rows, "window": window}
    for size, rows, window in ((64, 4, 20), (128, 1, 0), (256, 32, 20), (512, 32, 0))
]
_VOCABULARIES: _Settings = [
    {"vocabulary": size, "soft_cap": cap} for size, cap in ((4173, 0.0), (9000, 30.0), (37, 0.0))
]

# Each kernel's check, and the arguments of its cases. The first case is the quick one.
_CASES: dict[str, tuple[Callable[..., list[Tensor]], _Settings]] = {
    "embed": (_embed, _TABLES),
    "linear": (_linear, _MATMULS),
    "gated_linear": (_gated_linear, _MATMULS),
    "add_rms_norm_for": (_mlp, _QUANTIZED[0::3]),
    "gated_linear_for": (_mlp, _QUANTIZED[2::3]),
    "logits": (_logits, _UNQUANTIZED + _QUANTIZED),
    "mix_rows": (_mix_rows, _TABLES),
    "experts": (_experts, _MATMULS),
    "activate": (_activate, [{"activation": activation} for activation in get_args(Activation)]),
    "rms_norm": (_rms_norm, _NORMS),
    "add_rms_norm": (_add_rms_norm, _NORMS),
    "store_kv": (_attention, _STORES),
    "attend": (_attention, _HEADS),
    "penalize": (_penalize, [{"vocabulary": 4173}, {"vocabulary": 40_000}]),
    "logit_floor": (_logit_floor, _VOCABULARIES),
    "reduce_vocab": (_reduce_vocab, [size | {"floored": on} for size in _VOCABULARIES for on in (False, True)]),
    "sample_logits": (_sample_logits, _VOCABULARIES),
    "sample_hidden": (
        _sample_hidden,
        [size | {"rows": rows, "keep_probabilities": True} for size in _VOCABULARIES for rows in (4, 136)],
    ),
    "score_tokens": (_score_tokens, _VOCABULARIES),
    "cap_logits": (_cap_logits, [{"vocabulary": 4173, "soft_cap": 30.0}]),
    "select_experts": (_select_experts, [{"experts": 128, "groups": 0}, {"experts": 24, "groups": 4}]),
    "sandwich_norm": (_sandwich_norm, [{"width": 576}, {"width": 2816}]),
    "merge_branches": (_merge_branches, _QUANTIZED),
}
KERNELS = tuple(_CASES)
