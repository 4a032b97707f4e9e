"""A backend whose every call is repeated on the float32 reference, so that a model's own forward can check it."""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.check import KERNELS, largest_error, random_rows, refusal, tolerance
from unmask.kernels.formats.base import QuantizedTensor
from unmask.kernels.interface import Kernels, KVCache, Sampled, Stat, Storage, Weight
from unmask.kernels.reference import ReferenceKernels

PIECE_ROWS = 4096


class Call(NamedTuple):
    name: str  # a method of `Kernels`
    arguments: tuple[Any, ...]

    def copy(self) -> "Call":
        """With tensors of its own, since some kernels write to their arguments."""
        return Call(self.name, _cloned(self.arguments))


class Lockstep:
    """Build a model on `kernels`. Its weights are random, and those of one shape and type are one weight.

    A call with the shapes of an earlier one gets that one's result, so a forward costs a layer of each kind.
    """

    def __init__(self, backend: Kernels, observe: Callable[[Call], None] = lambda call: None) -> None:
        """`observe` sees each call before it is checked."""
        self._backend, self._observe = backend, observe
        self._reference = ReferenceKernels(backend.device, torch.float32)
        self._generator = torch.Generator(backend.device).manual_seed(0)
        self._made: dict[Hashable, Any] = {}
        self._twins: dict[int, Any] = {}  # by the id of each weight and cache, the reference's
        self._quantized: set[int] = set()
        self._results: dict[Hashable, Any] = {}
        self.kernels = copy(backend)
        vars(self.kernels).update({name: partial(self._call, name) for name in KERNELS}, new_weight=self._new_weight)

    def new_kv_cache(self, window: int, *sizes: int) -> KVCache:
        """Layers of one kind share it."""
        if (key := (window, sizes)) not in self._made:
            self._made[key] = cache = self._backend.new_kv_cache(*sizes)
            self._twins[id(cache)] = self._reference.new_kv_cache(*sizes)
        return self._made[key]

    def forget_results(self) -> None:
        self._results.clear()

    def _new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        if (key := (shape, storage)) not in self._made:
            self._made[key] = weight = self._backend.new_weight(shape, storage)
            self._twins[id(weight)] = twin = self._reference.new_weight(shape, storage)
            if isinstance(storage, str):
                self._quantized.add(id(weight))
            for expert in range(shape[0] if len(shape) == 3 else 1):
                for start in range(0, shape[-2], PIECE_ROWS):
                    size = min(PIECE_ROWS, shape[-2] - start), shape[-1]
                    rows = random_rows(size, storage, self._backend.dtype, self._generator)
                    weight.write(start, rows, expert)
                    twin.write(start, rows, expert)
        return self._made[key]

    def _call(self, name: str, *arguments: Any) -> Any:
        if (key := (name, *map(self._kind, _leaves(arguments)))) not in self._results:
            self._observe(Call(name, arguments))
            self._results[key] = self.check(name, arguments)
        return _cloned(self._results[key])

    def check(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """Makes the call, and raises if it disagrees with the reference's.

        Arguments are compared too, since some kernels write to them.
        """
        twins = _mapped(arguments, self._twin)
        expected = getattr(self._reference, name)(*twins)
        shapes = " x ".join(str(list(leaf.shape)) for leaf in _leaves(arguments) if isinstance(leaf, Weight))
        case = f"{arguments[0].shape[0]} rows{shapes and f' of weights {shapes}'}"
        try:
            result = getattr(self._backend, name)(*arguments)
            pairs = [
                *zip(_leaves(_mapped(result, _dequantized)), _leaves(expected), strict=True),
                *zip(arguments, twins, strict=True),
            ]
            if name == "select_experts":
                pairs = _without_near_ties(result, expected)
            if name == "sample_hidden":  # Its scratch may hold anything.
                pairs = _comparable_samples(result, expected)
            error = max(largest_error(*pair) for pair in pairs if isinstance(pair[0], Tensor))
        except ParameterError:  # the compiler's failure, which says what to do
            raise
        except Exception as raised:  # compilers and drivers raise types of their own
            raise refusal(self._backend, name, f"at {case} it raised {type(raised).__name__}: {raised}") from raised
        quantized = not self._quantized.isdisjoint(map(id, _leaves(arguments)))
        if error > (allowed := tolerance(self._backend, name, quantized)):
            raise refusal(self._backend, name, f"at {case} it is off by {error:.2g}, where {allowed:g} is allowed")
        return result

    def _twin(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(torch.float32, copy=True) if leaf.is_floating_point() else leaf
        return self._twins.get(id(leaf)) or _dequantized(leaf)

    def _kind(self, leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.stride(), leaf.dtype
        if isinstance(leaf, QuantizedTensor):
            return type(leaf), leaf.shape
        return id(leaf) if id(leaf) in self._twins else leaf


def _cloned(value: Any) -> Any:
    return _mapped(value, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def _dequantized(leaf: Any) -> Any:
    return leaf.dequantize() if isinstance(leaf, QuantizedTensor) else leaf


def _without_near_ties(result: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> list[tuple[Any, Any]]:
    """Each side's weights by expert id. Rounding may give a few rows other experts, and those are left out."""
    ids, order = result[0].sort()
    expected_ids, expected_order = expected[0].sort()
    same = (ids == expected_ids).all(1)
    if _too_many_differ(same):
        return [(ids, expected_ids)]
    return [(result[1].gather(1, order)[same], expected[1].gather(1, expected_order)[same])]


def _comparable_samples(result: Sampled, expected: Sampled) -> list[tuple[Any, Any]]:
    """Of greedy picks. Rounding may give a few rows another token, which is then just as likely."""
    columns = [Stat.PROBABILITY, Stat.RAW_PROBABILITY, Stat.ENTROPY]
    pairs = [(result.stats[:, column], expected.stats[:, column]) for column in columns]
    tokens, expected_tokens = result.stats[:, Stat.TOKEN].long(), expected.stats[:, Stat.TOKEN].long()
    if _too_many_differ(tokens == expected_tokens):
        return [(tokens, expected_tokens)]
    return [*pairs, (result.probabilities, expected.probabilities)]


def _too_many_differ(same: Tensor) -> bool:
    return bool((~same).sum() > 1 + len(same) // 20)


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
