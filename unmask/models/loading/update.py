"""Writes new weights into a loaded model, in place.

It runs the model's constructor again, with a loader that hands out the weights that the model already has and notes
what to write into them. So a family needs no code for this. Nothing is written until everything has been checked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats import format_named
from unmask.kernels.formats.base import CheckpointLayout, WeightFormat
from unmask.kernels.interface import Weight
from unmask.models.loading.adapter import Merged
from unmask.models.loading.checkpoint import FLOATS, Checkpoint, Entry, some_of
from unmask.models.loading.loader import Loader, Slice
from unmask.models.loading.new_weights import NewWeights, open_new
from unmask.models.loading.record import LoadedTensor, LoadedWeight, LoadRecord, model_tensors
from unmask.models.loading.source import Source, StoredMatrix

T = TypeVar("T")

ANOTHER_NETWORK = "the update's tensors would make another network than the one that is loaded"


class PartialSource(Source):
    """Some of a model's tensors. It notes which others are asked for, and cannot read those."""

    def __init__(
        self, entries: dict[str, Entry], layout: CheckpointLayout | None, others: frozenset[str], device: torch.device
    ) -> None:
        """`has` is true for `others` too."""
        super().__init__(device)
        self.given = Checkpoint("the update", entries, layout, device)
        self.lacking: set[str] = set()
        self._others = others

    def has(self, name: str) -> bool:
        return self.given.has(name) or name in self._others

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        return _unreadable if self._lacks(name) else self.given.tensor(name, shape, dummy)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        if self._lacks(name := f"{module}.weight"):
            return StoredMatrix(name, shape, torch.float32, _unreadable)
        return self.given.matrix(module, shape)

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        if self._lacks(name):
            return StoredMatrix(name, (len(rows), shape[2]), torch.float32, _unreadable)
        return self.given.stacked(name, shape, expert, rows)

    def check_all_used(self) -> None:
        if unknown := self.given.unknown():
            raise ModelError(f"the model has no tensor named {some_of(unknown)}")

    def _lacks(self, name: str) -> bool:
        if not self.given.has_any_form(name):
            self.lacking.add(name)
        return name in self.lacking


def _unreadable(*_: object) -> NoReturn:
    raise ModelError("this model's constructor reads its source directly, so an update must give every tensor")


@dataclass(frozen=True, slots=True)
class Write:
    """New values for one of the matrices that a weight joins."""

    target: LoadedWeight
    part: int
    expert: int
    start: int  # the first row in the weight
    values: Slice
    is_stored_quantized: bool


class Update(Loader):
    """A loader that makes no weight. It collects the writes to the recorded ones, which `apply` carries out."""

    def plan(self, record: LoadRecord, new: PartialSource) -> None:
        """Runs the constructor. Raises `ModelError` if the new tensors do not fit the model."""
        self._record, self._new = record, new
        self._targets, self._old_values = iter(record.weights), iter(record.values)
        self._writes: list[Write] = []
        self._values: dict[LoadedTensor, Tensor] = {}  # the new values of the plain tensors that are given
        self._tensors = model_tensors(record.construct(self), self)
        new.check_all_used()
        if [*self._targets, *self._old_values] or _sizes(self._tensors) != _sizes(record.tensors):
            raise ModelError(ANOTHER_NETWORK)

    def check_values(self) -> None:
        """Reads what is given, which raises `ModelError` for a damaged tensor, a NaN or an unusable scale."""
        for entry in self._new.given.entries.values():
            entry.read(slice(0) if entry.shape else ...)  # the first read checks the whole tensor
        for write in self._writes:
            if write.is_stored_quantized:
                for _ in write.values.matrix.pieces():
                    pass

    def apply(self, before_moving: Callable[[], object] = lambda: None) -> None:
        """Writes the new values. If it is interrupted, the tensors that it has not finished count as unwritten.

        A weight moves if it is too narrow for its new values. `before_moving` is called if one may.
        """
        for write in self._writes:
            write.target.unwritten.add(write.part)
        for loaded in self._values:
            loaded.unwritten = True
        self._widen(before_moving)
        for own, new in zip(self._record.tensors, self._tensors, strict=True):
            if not own.is_meta and own.data_ptr() != new.data_ptr():
                own.untyped_storage().copy_(new.untyped_storage())  # whole, since a tensor may be any kind of view
        for loaded, value in self._values.items():
            loaded.value, loaded.unwritten = loaded.value if loaded.is_in_model else value, False
        for write in self._writes:
            start, values = write.start, write.values
            for rows in values.matrix.pieces(values.rows, values.columns):
                write.target.weight.write(start, rows, write.expert)
                start += rows.shape[0]
            write.target.unwritten.discard(write.part)

    def _widen(self, before_moving: Callable[[], object]) -> None:
        """Widens the weights that would round their new values more than a fresh load does."""
        for write in self._writes:
            target, given = write.target, write.values.matrix.storage
            if not (isinstance(target.storage, torch.dtype) and isinstance(given, torch.dtype)):
                continue
            if (wider := torch.promote_types(target.storage, given)) != target.storage:
                before_moving()
                self.kernels.widen(target.weight, wider)
                target.storage = wider

    def tensor(self, name: str, *shape: int, dummy: float | None = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        read, loaded = self.source.tensor(name, shape, dummy), _next(self._old_values)
        if (value := loaded.value).shape != shape:
            raise ModelError(ANOTHER_NETWORK)
        if name not in self._new.lacking:
            value = self._values[loaded] = torch.empty_like(value).copy_(read())
        return value if loaded.is_in_model else value.to(self.kernels.device, copy=True)

    def head(self, module: str, table_module: str, table: Weight, tied: bool, quantizable: bool = True) -> Weight:
        if module in self._record.shared_heads:
            return table
        follows_table = module in self._record.tied and not self._new.given.has_any_form(f"{module}.weight")
        rows, columns = table.shape
        matrix = self.source.matrix(table_module if follows_table else module, (rows, columns))
        return self._pack([[Slice(matrix, range(rows), range(columns))]], stack=False)

    def _quantized(self, fused: dict[str, StoredMatrix], format: WeightFormat | None) -> dict[str, StoredMatrix]:
        return fused  # `_pack` quantizes them, to whatever format their weight has.

    def _pack(self, experts: list[list[Slice]], stack: bool) -> Weight:
        target = _next(self._targets)
        shape = (sum(len(piece.rows) for piece in experts[0]), len(experts[0][0].columns))
        if target.shape != ((len(experts), *shape) if stack else shape):
            raise ModelError(ANOTHER_NETWORK)
        for expert, slices in enumerate(experts):
            start, matrices = 0, self._in_format_of(target, [piece.matrix for piece in slices])
            for part, piece in enumerate(slices, expert * len(slices)):
                if piece.matrix in matrices:
                    values, is_quantized = replace(piece, matrix=matrices[piece.matrix]), _is_quantized(piece.matrix)
                    self._writes.append(Write(target, part, expert, start, values, is_quantized))
                start += len(piece.rows)
        return target.weight

    def _in_format_of(self, target: LoadedWeight, fused: Sequence[StoredMatrix]) -> dict[StoredMatrix, StoredMatrix]:
        """Each of the fused matrices that is given, with what to write for it."""
        given = {matrix: matrix for matrix in fused if matrix.name not in self._new.lacking}
        for matrix in filter(_is_quantized, given):
            if matrix.storage != target.storage:
                raise ModelError(f"tensor {matrix.name} is {matrix.storage}, but it was loaded as {target.storage}")
        dense = [matrix for matrix in given if not _is_quantized(matrix)]
        if not (dense and isinstance(target.storage, str)):
            return given
        format = format_named(target.storage)
        if format.shares_scale and (others := {matrix.name for matrix in fused if matrix not in dense}):
            reason = f"in {format.name} they share a scale"
            raise ModelError(f"tensor {dense[0].name} must be given together with {some_of(others)}: {reason}")
        return given | dict(zip(dense, self.source.quantized(dense, format), strict=True))


def plan_update(record: LoadRecord, new: NewWeights) -> Update:
    """Checks new weights against the model, and changes nothing. A `ModelError` names the tensor at fault."""
    entries, layout = open_new(new, record.folder, record.kernels.device)
    if not entries:
        raise ModelError("the update holds no tensor")
    _merge_tied(entries, record.tied)
    # A family may know a tensor by two names, and asks which one the checkpoint has. The update's own choice comes
    # first. If it is too small to show one, or leaves out a tensor that the family can do without, the load's holds.
    try:
        update = _planned(record, entries, layout, frozenset())
    except ModelError:
        update = _planned(record, entries, layout, record.names)
    update.check_values()
    return update


def _planned(
    record: LoadRecord, entries: dict[str, Entry], layout: CheckpointLayout | None, others: frozenset[str]
) -> Update:
    device = record.kernels.device
    new = PartialSource(entries, layout, others, device)
    update = record.new_loader(Merged(new, record.adapter, device) if record.adapter else new, Update)
    update.plan(record, new)
    return update


def _merge_tied(entries: dict[str, Entry], tied: dict[str, str]) -> None:
    """Leaves a tied head's values under its table's name alone, since they are one parameter."""
    for head, table in ((f"{head}.weight", f"{table}.weight") for head, table in tied.items()):
        if head in entries and entries[head].dtype in FLOATS:
            own = entries.pop(head)
            if entries.setdefault(table, own) is not own and not own.read(...).equal(entries[table].read(...)):
                raise ModelError(f"tensor {head} differs from {table}, but the model ties them")


def _is_quantized(matrix: StoredMatrix) -> bool:
    return isinstance(matrix.storage, str)


def _sizes(tensors: list[Tensor]) -> list[tuple[torch.Size, int]]:
    return [(tensor.shape, tensor.untyped_storage().nbytes()) for tensor in tensors]


def _next(recorded: Iterator[T]) -> T:
    if (each := next(recorded, None)) is None:
        raise ModelError(ANOTHER_NETWORK)
    return each
