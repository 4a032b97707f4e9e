"""Makes each call of a backend's kernels on the float32 reference too, and compares the two."""

from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.formats import FORMATS
from unmask.kernels.formats.base import QuantizedTensor
from unmask.kernels.interface import Kernels, KVCache, Matrix, Score, Stat, Storage, Weight
from unmask.kernels.reference import ReferenceKernels

_OF_A_MODEL = (  # the kernels that a forward and its head call
    *("embed", "linear", "gated_linear", "gated_linear_for", "logits", "mix_rows", "sample_hidden"),
    *("activate", "store_kv", "attend", "select_experts", "experts", "merge_branches"),
    *("rms_norm", "add_rms_norm", "add_rms_norm_for", "sandwich_norm"),
)
_IN_FLOAT32 = ("penalize", "logit_floor", "reduce_vocab", "score_tokens", "cap_logits")  # in any backend
# Of a result's largest magnitude.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The reference rounds neither activations nor KV, and a faulty kernel is off by about 1.
ROUNDED_ACTIVATIONS_TOLERANCE, ROUNDED_KV_TOLERANCE = 0.35, 0.15
PIECE_ROWS = 4096


class Call(NamedTuple):
    name: str  # a method of `Kernels`
    arguments: tuple[Any, ...]

    def on(self, kernels: Kernels) -> Any:
        return getattr(kernels, self.name)(*self.arguments)

    def copy(self) -> "Call":
        """With tensors of its own, since some kernels write to their arguments."""
        return Call(self.name, _cloned(self.arguments))


@dataclass(frozen=True, slots=True)
class Finding:
    kernel: str  # a method of `Kernels`
    case: str
    error: float  # the largest difference, as a share of the result's largest magnitude
    fault: str | None  # None if it passed


class Lockstep:
    """Compares calls whose weights and caches it has made, for each of which it keeps the reference's *twin*.

    A model can be built on `kernels`, which raises at the first call that disagrees. Its weights are random, and those
    of one shape and type are one weight. A call with the shapes of an earlier one gets that one's result, so a forward
    costs a layer of each kind.
    """

    near_ties = True  # whether rounding may give a few rows another token or other experts

    def __init__(
        self, backend: Kernels, device: torch.device | None = None, observe: Callable[[Call], None] = lambda call: None
    ) -> None:
        """The reference runs on `device`, by default the backend's. `observe` sees each new call of `kernels`."""
        self.backend, self._observe = backend, observe
        self._reference = ReferenceKernels(device or backend.device, torch.float32)
        self._made: dict[Hashable, Any] = {}
        self._twins: dict[int, Any] = {}  # by the id of each weight and cache
        self._storages: dict[int, Storage] = {}  # by the id of each weight
        self._results: dict[Hashable, Any] = {}
        self.kernels = copy(backend)
        checked = {name: partial(self._call, name) for name in _OF_A_MODEL}
        vars(self.kernels).update(checked, new_weight=self.new_weight)

    def new_weight(self, shape: tuple[int, ...], storage: Storage, rows: Tensor | None = None) -> Weight:
        """A random weight, or one that repeats `rows`, each time with their columns in another rotation."""
        if (key := (shape, storage)) not in self._made:
            weight, twin = (side.new_weight(shape, storage) for side in (self.backend, self._reference))
            height = PIECE_ROWS if rows is None else len(rows)
            for expert, start in product(range(shape[0] if len(shape) == 3 else 1), range(0, shape[-2], height)):
                size = min(height, shape[-2] - start), shape[-1]
                piece = self._random_rows(size, storage) if rows is None else rows.roll(start, 1)[: size[0]]
                weight.write(start, piece, expert)
                twin.write(start, piece, expert)
            self._made[key], self._twins[id(weight)], self._storages[id(weight)] = weight, twin, storage
        return self._made[key]

    def new_kv_cache(self, window: int, *sizes: int) -> KVCache:
        """Layers of one kind share it. It starts full of NaN, which shows if a kernel reads what it should not."""
        if (key := (window, sizes)) not in self._made:
            self._made[key] = cache = self.backend.new_kv_cache(*sizes)
            self._twins[id(cache)] = self._reference.new_kv_cache(*sizes)
            cache.keys.fill_(torch.nan)
            cache.values.fill_(torch.nan)
        return self._made[key]

    def forget_results(self) -> None:
        self._results.clear()

    def compare(self, call: Call) -> tuple[Any, Finding]:
        """The backend's result, and how far it is from the reference's."""
        twin = Call(call.name, _mapped(call.arguments, self._twin))
        expected = _outcome(twin, twin.on(self._reference))
        weights = [leaf for leaf in _leaves(call.arguments) if id(leaf) in self._storages]
        allowed = self._tolerance(call.name, any(isinstance(self._storages[id(each)], str) for each in weights))
        result, error = None, torch.inf
        try:
            result = call.on(self.backend)
            actual = [each.to(self._reference.device) for each in _outcome(call, result)]
            if self.near_ties and call.name in ("select_experts", "sample_hidden"):
                actual, expected = _without_near_ties(call.name, actual, expected)
            error = max(largest_error(*pair) for pair in zip(actual, expected, strict=True))
            fault = None if error <= allowed else f"off by {error:.2g}, where {allowed:g} is allowed"
        except ParameterError as raised:  # the compiler's failure, in words for the user
            fault = str(raised)
        except Exception as raised:  # noqa: BLE001 - drivers raise types of their own
            fault = f"raised {type(raised).__name__}: {raised}"
        operands = [list(call.arguments[0].shape), *(f"{list(w.shape)} in {self._storages[id(w)]}" for w in weights)]
        return result, Finding(call.name, " x ".join(map(str, operands)), error, fault)

    def _call(self, name: str, *arguments: Any) -> Any:
        if (key := (name, *map(self._kind, _leaves(arguments)))) not in self._results:
            self._observe(Call(name, arguments))
            result, finding = self.compare(Call(name, arguments))
            require(self.backend, [finding])
            self._results[key] = result
        return _cloned(self._results[key])

    def _tolerance(self, kernel: str, has_quantized_weight: bool) -> float:
        """The largest error that rounding explains."""
        if has_quantized_weight and self.backend.quantize_activations:
            return ROUNDED_ACTIVATIONS_TOLERANCE
        if kernel in ("store_kv", "attend") and self.backend.kv_cache_dtype != "auto":
            return ROUNDED_KV_TOLERANCE
        return TOLERANCE[torch.float32 if kernel in _IN_FLOAT32 else self.backend.dtype]

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self._reference.device).manual_seed(0)

    def _random_rows(self, shape: tuple[int, int], storage: Storage) -> Matrix:
        """Rows of a weight that keeps its input's magnitude. Unquantized, they are exact in the backend's type."""
        rows = torch.randn(shape, generator=self._generator, device=self._reference.device) * shape[1] ** -0.5
        rows = rows.to(self.backend.dtype)
        return FORMATS[storage].of(rows) if isinstance(storage, str) else rows.to(storage)

    def _twin(self, leaf: Any) -> Any:
        if isinstance(leaf := _dequantized(leaf), Tensor):
            return leaf.to(self._reference.device, torch.float32 if leaf.is_floating_point() else None, copy=True)
        return self._twins.get(id(leaf), leaf)

    def _kind(self, leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.stride(), leaf.dtype
        if isinstance(leaf, QuantizedTensor):
            return type(leaf), leaf.shape
        return id(leaf) if id(leaf) in self._twins else leaf


def require(kernels: Kernels, findings: Iterable[Finding]) -> None:
    """Refuses the backend at the first fault."""
    for finding in findings:
        if finding.fault:
            raise ParameterError(
                "backend",
                f"the {kernels.name} backend's {finding.kernel} failed its check on {kernels.device}, at "
                f"{finding.case}: {finding.fault}. `unmask doctor` checks every kernel, and backend='reference' does "
                "without them",
            )


def largest_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, as a share of the largest magnitude that was expected."""
    if actual.shape != expected.shape:
        return torch.inf
    if torch.equal(actual.to(expected.dtype), expected):
        return 0.0
    if not expected.is_floating_point():
        return torch.inf
    difference = (actual.float() - expected).masked_fill(actual == expected, 0).abs()
    return float(difference.nan_to_num(torch.inf, torch.inf).max() / expected[expected.isfinite()].abs().max())


def _outcome(call: Call, result: Any) -> list[Tensor]:
    """All that a call has computed, in tensors that each have one scale. Ids are integers, which must be equal."""
    if call.name == "select_experts":
        ids, order = result[0].sort()
        return [ids, result[1].gather(1, order)]
    if call.name == "score_tokens":
        top = call.arguments[3]
        exact = [Score.TOKEN, Score.RANK, *range(len(Score), len(Score) + top)]
        return [result[:, exact].long(), result[:, Score.LOGPROB], result[:, -top:]]
    if call.name in ("reduce_vocab", "sample_logits", "sample_hidden"):  # The first leaves probabilities in its logits.
        stats, probabilities = (result, call.arguments[0]) if call.name == "reduce_vocab" else result
        kept = [] if probabilities is None else [probabilities]
        return [stats[:, : Stat.PROBABILITY].long(), *stats[:, Stat.PROBABILITY :].T, *kept]
    # Some kernels write to their arguments.
    written = [each for each in call.arguments if isinstance(each, Tensor | QuantizedTensor)]
    return [_dequantized(leaf) for leaf in (*_leaves(result), *written) if leaf is not None]


def _without_near_ties(kernel: str, actual: list[Tensor], expected: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Forgives a few rows for having other ids, which come first. If those rows are many, it is a fault.

    Other experts have other weights, so those are left out too. Another token must be just as likely.
    """
    same = (actual[0] == expected[0]).all(1)
    if (~same).sum() > 1 + len(same) // 20:
        return actual, expected
    if kernel == "sample_hidden":
        return actual[1:], expected[1:]
    return [each[same] for each in actual], [each[same] for each in expected]


def _cloned(value: Any) -> Any:
    return _mapped(value, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def _dequantized(leaf: Any) -> Any:
    return leaf.dequantize() if isinstance(leaf, QuantizedTensor) else leaf


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples and records, with each leaf changed."""
    if isinstance(value, tuple):
        return tuple(_mapped(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, KVCache | Weight | QuantizedTensor | type):
        return replace(value, **{field.name: _mapped(getattr(value, field.name), change) for field in fields(value)})
    return change(value)


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(value, leaves.append)
    return leaves
