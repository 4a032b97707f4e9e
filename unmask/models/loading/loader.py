"""Gives a model's constructor its weights: joined, quantized, split over ranks and laid out for the backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

import torch
from torch import Tensor

from unmask.errors import ModelError, ParameterError
from unmask.kernels.formats import format_named
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.checkpoint import Checkpoint, StoredMatrix

Split = Literal["rows", "columns"] | None
MAX_CONTEXT = 2**30  # positions are int32, and a window is added to them


@dataclass(frozen=True, slots=True)
class Shard:
    """This process's part of a model that is split over several."""

    rank: int = 0
    size: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x  # the sum over the ranks

    def part(self, length: int, unit: int, name: str) -> range:
        """This rank's share of `length`, in whole units.

        With fewer units than ranks, several ranks get the same one.
        """
        units = length // unit
        if self.size > 1 and (length % unit or (units % self.size and self.size % units)):
            raise ParameterError(
                "tensor_parallel_size",
                f"tensor_parallel_size={self.size} cannot split {name}: {length} in runs of {unit}",
            )
        first = self.rank * units // self.size
        return range(first * unit, (first + max(1, units // self.size)) * unit) if self.size > 1 else range(length)


@dataclass(frozen=True, slots=True)
class Part:
    """One module's matrix, as some of the rows of a weight that joins several."""

    module: str
    rows: int
    unit: int = 1  # rows that must stay on one rank, such as an attention head's
    start: int = 0  # If the checkpoint stores several parts in one tensor: this one's first row,
    stored_rows: int = 0  # and that tensor's height.

    def left_out(self) -> "Part":
        """This part with no rows. Its matrix still counts when the others are quantized, as they may share a scale."""
        return replace(self, rows=0, stored_rows=self.stored_rows or self.rows)


@dataclass(frozen=True, slots=True)
class Slice:
    """The rows and columns of a stored matrix that this rank holds."""

    matrix: StoredMatrix
    rows: range
    columns: range

    def write(self, weight: Weight, start: int, expert: int) -> None:
        for piece in self.matrix.pieces(self.rows, self.columns):
            weight.write(start, piece, expert)
            start += piece.shape[0]


@dataclass(slots=True, eq=False)
class LoadedWeight:
    """A weight that the model holds. The object stays the same while its memory is freed and allocated again."""

    weight: Weight
    shape: tuple[int, ...]
    storage: Storage
    parts: list[str]  # the checkpoint's name for each matrix that it joins, one expert after another


class Loader:
    """Reads a model's weights as its constructor asks for them."""

    def __init__(
        self,
        source: Checkpoint,
        kernels: Kernels,
        format: WeightFormat | None,
        max_model_len: int | None,
        shard: Shard,
        adapter: Adapter | None,
        reads: bool,
    ) -> None:
        """With a `format`, it quantizes the quantizable matrices that are not stored quantized already.

        Unless it `reads`, it only checks names and shapes, and makes room. `adapter` is the one to merge.
        """
        self.source, self.kernels, self.format, self.adapter = source, kernels, format, adapter
        self.max_model_len, self.shard = max_model_len, shard
        self.coarse = format is not None and format.bits < 8  # a family may then spare its sensitive matrices
        self.nbytes = 0
        self.weights: list[LoadedWeight] = []  # in the order in which the constructor asked for them
        self.rounded: dict[str, StoredMatrix] = {}  # unless it reads: the matrices that it would quantize, by module
        self.tied: dict[str, str] = {}  # a shared module's second name, which `unmask quantize` must list too
        self.tied_heads: dict[str, str] = {}  # for each head that has an embedding table's values, that table's module
        self.shared_heads: set[str] = set()  # those of them that are the table itself, and not a quantized copy
        self.warnings: set[str] = set()  # for the user, once the model has loaded
        self._reads = reads and kernels.device.type != "meta"

    @contextmanager
    def reading(self, source: Checkpoint) -> Iterator[None]:
        """Inside the block, loads from another source, such as a draft adapter's file."""
        own, self.source, self.adapter = (self.source, self.adapter), source, None
        try:
            yield
        finally:
            self.source, self.adapter = own

    def context(self, trained: int) -> int:
        """The model's context: `max_model_len`, or by default the `trained` one."""
        if (context := self.max_model_len or trained) > trained:
            raise ParameterError("max_model_len", f"max_model_len is past the model's context of {trained} tokens")
        if context > MAX_CONTEXT:
            message = f"a context of {context} tokens is past the limit of {MAX_CONTEXT}"
            raise ParameterError("max_model_len", f"{message}; set a shorter one with max_model_len (--max-model-len)")
        return context

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor."""
        return self.source.has(name)

    def tensor(self, name: str, *shape: int, dummy: float | None = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that every rank holds whole, by default in the compute type."""
        read = self.source.tensor(name, shape, dummy)
        tensor = torch.empty(shape, dtype=dtype or self.kernels.dtype, device=self.kernels.device)
        self.nbytes += tensor.nbytes
        if self._reads:
            tensor.copy_(read())
        elif not tensor.is_meta:  # Large norm weights would magnify rounding errors in the kernels' check.
            tensor.uniform_(0.2, 0.5, generator=torch.Generator(tensor.device).manual_seed(0))
        return tensor

    def bias(self, parts: Sequence[Part], split: Split = None) -> Tensor:
        biases = []
        for part in parts:
            whole = self.tensor(f"{part.module}.bias", part.stored_rows or part.rows, dummy=0.0)
            rows = self.own_rows(part, split)
            biases.append(whole[rows.start : rows.stop])
        # On the meta device `cat` would import torch's compiler, which takes seconds.
        return biases[0].new_empty(sum(map(len, biases))) if biases[0].is_meta else torch.cat(biases)

    def weight(self, parts: Sequence[Part], columns: int, split: Split = None, quantizable: bool = True) -> Weight:
        """One weight that has the parts' rows, one part after another."""
        modules = {part.module: (part.stored_rows or part.rows, columns) for part in parts}
        matrices = {module: self._matrix(module, shape) for module, shape in modules.items()}
        matrices = self._quantized(matrices, self.format if quantizable else None)
        slices = [
            Slice(matrices[part.module], self.own_rows(part, split), self._columns(matrices[part.module], split))
            for part in parts
        ]
        return self._pack([slices])

    def table(self, module: str, rows: int, columns: int) -> Weight:
        """An embedding table."""
        matrix = self._matrix(module, (rows, columns))
        if matrix.is_quantized:
            raise ModelError(f"{matrix.name} is quantized, which is not supported for an embedding table")
        return self._whole(matrix)

    def head(self, module: str, table_module: str, table: Weight, tied: bool, quantizable: bool = True) -> Weight:
        """The output projection.

        If `tied`, it is the embedding table, unless the checkpoint stores other values for it. A quantized tied head is
        a second copy, so that lookups keep the exact table.
        """
        rows, columns = table.shape
        shared = self._matrix(table_module, (rows, columns))
        stored = not tied or self.source.has_any_form(f"{module}.weight")
        matrix = self._matrix(module, (rows, columns)) if stored else shared
        if tied:
            self.tied[table_module] = module
            if not (stored and self._reads) or matrix.is_quantized or _equal(matrix, shared):
                self.tied_heads[module] = table_module
        if matrix.is_quantized:
            return self._whole(matrix)
        if quantizable and self.format:
            format = format_named(self.format.head or self.format.name)
            if not tied and format is self.format:
                matrix = self._quantized({module: matrix}, format)[module]
            else:  # `unmask quantize` must not write this one: other engines would tie it again, or misread its format
                (matrix,) = self.source.quantized([matrix], format)
        elif module in self.tied_heads:
            self.shared_heads.add(module)
            return table
        return self._whole(matrix)

    def experts(self, module: str, count: int, hidden: int, width: int) -> tuple[Weight, Weight]:
        """The gate-and-up and down weights of all experts. They may be stored one by one, or stacked in one tensor."""
        own, is_stacked = self.shard.part(width, 1, module), self.has(f"{module}.gate_up_proj")
        gate_ups, downs = [], []
        for expert in range(count):
            gate, up, down = (f"{module}.{expert}.{name}_proj" for name in ("gate", "up", "down"))
            if is_stacked:
                both = partial(self._stacked, f"{module}.gate_up_proj", (count, 2 * width, hidden), expert)
                fused = {gate: both(range(width)), up: both(range(width, 2 * width))}
                out = self._stacked(f"{module}.down_proj", (count, hidden, width), expert, range(hidden))
            else:
                fused = {name: self._matrix(name, (width, hidden)) for name in (gate, up)}
                out = self._matrix(down, (hidden, width))
            fused, out = self._quantized(fused, self.format), self._quantized({down: out}, self.format)[down]
            gate_ups.append([Slice(matrix, own, range(hidden)) for matrix in fused.values()])
            downs.append([Slice(out, range(hidden), self._columns(out, "columns"))])
        return self._pack(gate_ups, count), self._pack(downs, count)

    def _matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        matrix = self.source.matrix(module, shape)
        return self.adapter.merged(module, matrix, self.source.device) if self.adapter else matrix

    def _stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        return self.source.stacked(name, shape, expert, rows)

    def _quantized(self, fused: dict[str, StoredMatrix], format: WeightFormat | None) -> dict[str, StoredMatrix]:
        """Quantizes matrices that are joined into one weight, together, unless one is stored quantized."""
        if format and not any(matrix.is_quantized for matrix in fused.values()):
            fused = dict(zip(fused, self.source.quantized(list(fused.values()), format), strict=True))
            if not self._reads:
                self.rounded |= fused
        return fused

    def own_rows(self, part: Part, split: Split) -> range:
        """The rows of the part's stored matrix that this rank holds."""
        rows = self.shard.part(part.rows, part.unit, part.module) if split == "rows" and part.rows else range(part.rows)
        return range(part.start + rows.start, part.start + rows.stop)

    def _columns(self, matrix: StoredMatrix, split: Split) -> range:
        width = matrix.shape[1]
        if split != "columns" or self.shard.size == 1:
            return range(width)
        unit = format_named(matrix.storage).group if isinstance(matrix.storage, str) else 1
        if width % (unit * self.shard.size):
            message = f"tensor_parallel_size={self.shard.size} cannot split the {width} columns of {matrix.name}"
            raise ParameterError("tensor_parallel_size", f"{message} in runs of {unit}")
        return self.shard.part(width, unit, matrix.name)

    def _whole(self, matrix: StoredMatrix) -> Weight:
        return self._pack([[Slice(matrix, *map(range, matrix.shape))]])

    def _pack(self, experts: list[list[Slice]], *stack: int) -> Weight:
        """Joins each expert's slices by rows. A weight with no `stack` dimension has one such list."""
        shape = (*stack, sum(len(piece.rows) for piece in experts[0]), len(experts[0][0].columns))
        matrices = [piece.matrix for slices in experts for piece in slices]
        target = self._weight_for(shape, matrices)
        for expert, slices in enumerate(experts):
            self._fill(target, expert, slices)
        return target.weight

    def _weight_for(self, shape: tuple[int, ...], matrices: list[StoredMatrix]) -> LoadedWeight:
        weight = self.kernels.new_weight(shape, storage := _common_storage(matrices))
        self.nbytes += weight.nbytes
        self.weights.append(LoadedWeight(weight, shape, storage, [matrix.name for matrix in matrices]))
        return self.weights[-1]

    def _fill(self, target: LoadedWeight, expert: int, slices: list[Slice]) -> None:
        start = 0
        for piece in slices if self._reads else ():
            piece.write(target.weight, start, expert)
            start += len(piece.rows)


def _common_storage(matrices: list[StoredMatrix]) -> Storage:
    dense = {matrix.name: matrix.storage for matrix in matrices if isinstance(matrix.storage, torch.dtype)}
    if dense and any(matrix.is_quantized for matrix in matrices):
        raise ModelError(f"{next(iter(dense))} is not quantized, but a matrix that runs fused with it is")
    return reduce(torch.promote_types, set(dense.values())) if dense else matrices[0].storage


def _equal(first: StoredMatrix, second: StoredMatrix) -> bool:
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b) for a, b in pairs)
