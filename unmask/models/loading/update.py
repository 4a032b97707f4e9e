"""Writes new weights into a loaded model, in place.

It runs the model's constructor again, with a loader that hands out the weights that the model already has and notes
what to write into them. So a family needs no code for this. Nothing is written until everything has been checked.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats import format_named
from unmask.kernels.interface import Weight
from unmask.models.loading.checkpoint import FLOATS, Checkpoint, StoredMatrix
from unmask.models.loading.files import Entry, some_of
from unmask.models.loading.loader import LoadedWeight, Loader, Slice
from unmask.models.loading.new_weights import NewWeights, open_new
from unmask.models.loading.record import LoadedTensor, LoadRecord, model_tensors

T = TypeVar("T")

ANOTHER_NETWORK = "the update's tensors would make another network than the one that is loaded"


class Update(Loader):
    """A loader that makes no weight. It collects the writes to the recorded ones, which `apply` carries out."""

    def __init__(self, record: LoadRecord, new: Checkpoint, others: Collection[str]) -> None:
        """Runs the constructor, which is told that `new` has the `others` too. It raises if `new` does not fit."""
        # It gets no format, since `_fill` quantizes each matrix to whatever format its weight has.
        super().__init__(new, record.kernels, None, record.max_model_len, record.shard, record.adapter, True)
        self._record, self._others = record, others
        self._targets, self._old_values = iter(record.weights), iter(record.values)
        self._writes: dict[tuple[LoadedWeight, int], Callable[[], None]] = {}  # by weight and the index of its part
        self._wider: dict[LoadedWeight, torch.dtype] = {}  # for weights that would round more than a fresh load does
        self._given_quantized: set[StoredMatrix] = set()
        self._values: dict[LoadedTensor, Tensor] = {}  # the new values of the plain tensors that are given
        self.coarse = record.coarse
        self.tensors = model_tensors(record.construct(self), self)
        if unknown := new.unknown():
            raise ModelError(f"the model has no tensor named {some_of(unknown)}")
        if [*self._targets, *self._old_values] or _sizes(self.tensors) != _sizes(record.tensors):
            raise ModelError(ANOTHER_NETWORK)

    def check_values(self) -> None:
        """Reads what is given, which raises `ModelError` for a damaged tensor, a NaN or an unusable scale."""
        for entry in self.source.entries.values():
            entry.read(slice(0) if entry.shape else ...)  # the first read checks the whole tensor
        for matrix in self._given_quantized:
            for _ in matrix.pieces():
                pass

    def apply(self, before_moving: Callable[[], object] = lambda: None) -> None:
        """Writes the new values. If it is interrupted, all that it was to write counts as unwritten.

        A weight moves if it is too narrow for its new values. `before_moving` is called if one may.
        """
        record = self._record
        changing: dict[Hashable, str] = {(target, part): target.parts[part] for target, part in self._writes}
        changing |= {loaded: loaded.name for loaded in self._values}
        record.unwritten |= changing
        for target, storage in self._wider.items():
            before_moving()
            self.kernels.widen(target.weight, storage)
            target.storage = storage
        for write in self._writes.values():
            write()
        for loaded, value in self._values.items():
            loaded.value = loaded.value.copy_(value) if loaded.is_in_model else value
        # What the constructor computes may come from any of those, so it runs once more, with nothing new.
        self.tensors.clear()  # which frees the memory of the first run's
        again = Update(record, Checkpoint("no update", {}), record.names)
        for own, new in zip(record.tensors, again.tensors, strict=True):
            if not own.is_meta and own.data_ptr() != new.data_ptr():
                own.untyped_storage().copy_(new.untyped_storage())  # whole, since a tensor may be any kind of view
        for key in changing:
            del record.unwritten[key]

    def has(self, name: str) -> bool:
        return super().has(name) or name in self._others

    def tensor(self, name: str, *shape: int, dummy: float | None = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        read = self.source.tensor(name, shape, dummy) if self.source.has_any_form(name) else None
        loaded = _next(self._old_values)
        if (value := loaded.value).shape != shape:
            raise ModelError(ANOTHER_NETWORK)
        if read:
            value = self._values[loaded] = torch.empty_like(value).copy_(read())
        return value if loaded.is_in_model else value.to(self.kernels.device, copy=True)

    def head(self, module: str, table_module: str, table: Weight, tied: bool, quantizable: bool = True) -> Weight:
        if module in self._record.shared_heads:
            return table
        follows_table = module in self._record.tied_heads and not self.source.has_any_form(f"{module}.weight")
        rows, columns = table.shape
        return self._whole(self._matrix(table_module if follows_table else module, (rows, columns)))

    def _matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        if self.source.has_any_form(name := f"{module}.weight"):
            return super()._matrix(module, shape)
        return StoredMatrix(name, shape, torch.float32, _not_given)

    def _stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        if self.source.has(name):
            return super()._stacked(name, shape, expert, rows)
        return StoredMatrix(name, (len(rows), shape[2]), torch.float32, _not_given)

    def _weight_for(self, shape: tuple[int, ...], matrices: list[StoredMatrix]) -> LoadedWeight:
        if (target := _next(self._targets)).shape != shape:
            raise ModelError(ANOTHER_NETWORK)
        return target

    def _fill(self, target: LoadedWeight, expert: int, slices: list[Slice]) -> None:
        start, given = 0, self._in_format_of(target, [piece.matrix for piece in slices])
        for part, piece in enumerate(slices, expert * len(slices)):
            if piece.matrix in given:
                values = replace(piece, matrix=given[piece.matrix])
                self._writes[target, part] = partial(values.write, target.weight, start, expert)
            start += len(piece.rows)

    def _in_format_of(self, target: LoadedWeight, fused: list[StoredMatrix]) -> dict[StoredMatrix, StoredMatrix]:
        """Each of the fused matrices that is given, with what to write for it."""
        given = {matrix: matrix for matrix in fused if matrix.read is not _not_given}
        dense = [matrix for matrix in given if not matrix.is_quantized]
        for matrix in (matrix for matrix in given if matrix.is_quantized):
            if matrix.storage != target.storage:
                raise ModelError(f"tensor {matrix.name} is {matrix.storage}, but it was loaded as {target.storage}")
            self._given_quantized.add(matrix)
        if not dense:
            return given
        if isinstance(target.storage, torch.dtype):
            types = [matrix.storage for matrix in dense if isinstance(matrix.storage, torch.dtype)]
            if (wider := reduce(torch.promote_types, types, self._wider.get(target, target.storage))) != target.storage:
                self._wider[target] = wider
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
    _merge_tied(entries, record.tied_heads)
    given = partial(Checkpoint, "the update", entries, layout, record.kernels.device)
    # A family may know a tensor by two names, and asks which one the checkpoint has. The update's own choice comes
    # first. If it is too small to show one, or leaves out a tensor that the family can do without, the load's holds.
    try:
        update = Update(record, given(), ())
    except ModelError:
        update = Update(record, given(), record.names)
    update.check_values()
    return update


def _not_given(rows: range, columns: range) -> NoReturn:
    """The `read` of a matrix that an update leaves as it is."""
    raise AssertionError


def _merge_tied(entries: dict[str, Entry], tied: dict[str, str]) -> None:
    """Leaves a tied head's values under its table's name alone, since they are one parameter."""
    for head, table in ((f"{head}.weight", f"{table}.weight") for head, table in tied.items()):
        if head in entries and entries[head].dtype in FLOATS:
            own = entries.pop(head)
            if entries.setdefault(table, own) is not own and not own.read(...).equal(entries[table].read(...)):
                raise ModelError(f"tensor {head} differs from {table}, but the model ties them")


def _sizes(tensors: list[Tensor]) -> list[tuple[torch.Size, int]]:
    return [(tensor.shape, tensor.untyped_storage().nbytes()) for tensor in tensors]


def _next(recorded: Iterator[T]) -> T:
    if (each := next(recorded, None)) is None:
        raise ModelError(ANOTHER_NETWORK)
    return each
