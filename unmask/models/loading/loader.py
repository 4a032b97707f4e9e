"""Gives a model's constructor its weights: joined, quantized, split over ranks and laid out for the backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from unmask.errors import ModelError, ParameterError
from unmask.kernels.formats import format_named
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.models.loading.source import Source, StoredMatrix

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


@dataclass(frozen=True, slots=True)
class Slice:
    matrix: StoredMatrix
    rows: range
    columns: range


class Loader:
    """Reads a model's weights as its constructor asks for them.

    On the meta device it reads nothing, and only checks names and shapes and adds up sizes.
    """

    def __init__(
        self, source: Source, kernels: Kernels, format: WeightFormat | None, max_model_len: int | None, shard: Shard
    ) -> None:
        """With a `format`, it quantizes the quantizable matrices that are not stored quantized already."""
        self.source = source
        self.kernels = kernels
        self.shard = shard
        self.nbytes = 0
        self.rounded: dict[str, StoredMatrix] = {}  # on the meta device: the matrices that it quantizes, by module
        self.tied: dict[str, str] = {}  # a shared module's second name, which `unmask quantize` must list too
        self.warnings: set[str] = set()  # for the user, once the model has loaded
        self.formats: set[str] = set()  # of the quantized weights
        self.coarse = format is not None and format.bits < 8  # a family may then spare its sensitive matrices
        self._format = format
        self._max_model_len = max_model_len
        self._reads = kernels.device.type != "meta"

    @contextmanager
    def reading(self, source: Source) -> Iterator[None]:
        """Inside the block, loads from another source, such as an adapter's file."""
        own, self.source = self.source, source
        try:
            yield
        finally:
            self.source = own

    def context(self, trained: int) -> int:
        """The model's context: `max_model_len`, or by default the `trained` one."""
        if self._max_model_len and self._max_model_len > trained:
            raise ParameterError("max_model_len", f"max_model_len is past the model's context of {trained} tokens")
        if (context := self._max_model_len or trained) > MAX_CONTEXT:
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
        return tensor.copy_(read()) if self._reads else tensor

    def bias(self, parts: Sequence[Part], split: Split = None) -> Tensor:
        biases = []
        for part in parts:
            rows = self._rows(part, split)
            biases.append(
                self.tensor(f"{part.module}.bias", part.stored_rows or part.rows, dummy=0.0)[rows.start : rows.stop]
            )
        # On the meta device `cat` would import torch's compiler, which takes seconds.
        return torch.cat(biases) if self._reads else biases[0].new_empty(sum(map(len, biases)))

    def weight(self, parts: Sequence[Part], columns: int, split: Split = None, quantizable: bool = True) -> Weight:
        """One weight that has the parts' rows, one part after another."""
        modules = {part.module: (part.stored_rows or part.rows, columns) for part in parts}
        matrices = {module: self.source.matrix(module, shape) for module, shape in modules.items()}
        matrices = self._quantized(matrices, self._format if quantizable else None)
        slices = [
            Slice(matrices[part.module], self._rows(part, split), self._columns(matrices[part.module], split))
            for part in parts
        ]
        return self._pack([slices], stack=False)

    def table(self, module: str, rows: int, columns: int) -> Weight:
        """An embedding table."""
        matrix = self.source.matrix(module, (rows, columns))
        if isinstance(matrix.storage, str):
            raise ModelError(f"{matrix.name} is quantized, which is not supported for an embedding table")
        return self._pack([[Slice(matrix, range(rows), range(columns))]], stack=False)

    def head(self, module: str, table_module: str, table: Weight, tied: bool, quantizable: bool = True) -> Weight:
        """The output projection.

        If `tied`, it is the embedding table, unless the checkpoint stores other values for it. A quantized tied head is
        a second copy, so that lookups keep the exact table.
        """
        rows, columns = table.shape
        shared = self.source.matrix(table_module, (rows, columns))
        stored = not tied or self.source.has_any_form(f"{module}.weight")
        matrix = self.source.matrix(module, (rows, columns)) if stored else shared
        dense = not isinstance(matrix.storage, str)
        if tied:
            self.tied[table_module] = module
        if dense and quantizable and self._format:
            format = format_named(self._format.head or self._format.name)
            if not tied and format is self._format:
                matrix = self._quantized({module: matrix}, format)[module]
            else:  # `unmask quantize` must not write this one: other engines would tie it again, or misread its format
                (matrix,) = self.source.quantized([matrix], format)
        elif dense and tied and not (stored and self._reads and not equal(matrix, shared)):
            return table
        return self._pack([[Slice(matrix, range(rows), range(columns))]], stack=False)

    def experts(self, module: str, count: int, hidden: int, width: int) -> tuple[Weight, Weight]:
        """The gate-and-up and down weights of all experts. They may be stored one by one, or stacked in one tensor."""
        own = self.shard.part(width, 1, module)
        gate_up, down = [], []
        for expert in range(count):
            gate, up = self._expert(module, count, expert, ("gate", "up"), hidden, width)
            (out,) = self._expert(module, count, expert, ("down",), hidden, width)
            gate_up.append([Slice(gate, own, range(hidden)), Slice(up, own, range(hidden))])
            down.append([Slice(out, range(hidden), self._columns(out, "columns"))])
        return self._pack(gate_up, stack=True), self._pack(down, stack=True)

    def _expert(
        self, module: str, count: int, expert: int, names: Sequence[str], hidden: int, width: int
    ) -> list[StoredMatrix]:
        fused = {}
        for name in names:
            alone = f"{module}.{expert}.{name}_proj"
            if not self.source.has(f"{module}.gate_up_proj"):
                fused[alone] = self.source.matrix(alone, (hidden, width) if name == "down" else (width, hidden))
            elif name == "down":
                fused[alone] = self.source.stacked(f"{module}.down_proj", (count, hidden, width), expert, range(hidden))
            else:
                rows = range(width) if name == "gate" else range(width, 2 * width)
                fused[alone] = self.source.stacked(f"{module}.gate_up_proj", (count, 2 * width, hidden), expert, rows)
        return list(self._quantized(fused, self._format).values())

    def _quantized(self, fused: dict[str, StoredMatrix], format: WeightFormat | None) -> dict[str, StoredMatrix]:
        """Quantizes matrices that are joined into one weight, together, unless one is stored quantized."""
        if format and not any(isinstance(matrix.storage, str) for matrix in fused.values()):
            fused = dict(zip(fused, self.source.quantized(list(fused.values()), format), strict=True))
            if not self._reads:
                self.rounded |= fused
        return fused

    def _rows(self, part: Part, split: Split) -> range:
        rows = self.shard.part(part.rows, part.unit, part.module) if split == "rows" else range(part.rows)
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

    def _pack(self, experts: list[list[Slice]], stack: bool) -> Weight:
        shape = (sum(len(piece.rows) for piece in experts[0]), len(experts[0][0].columns))
        storage = common_storage([piece.matrix for slices in experts for piece in slices])
        weight = self.kernels.new_weight((len(experts), *shape) if stack else shape, storage)
        self.nbytes += weight.nbytes
        self.formats |= {storage} if isinstance(storage, str) else set()
        for expert, slices in enumerate(experts if self._reads else []):
            start = 0
            for piece in slices:
                for rows in piece.matrix.pieces(piece.rows, piece.columns):
                    weight.write(start, rows, expert)
                    start += rows.shape[0]
        return weight


def common_storage(matrices: list[StoredMatrix]) -> Storage:
    dense = {matrix.name: matrix.storage for matrix in matrices if isinstance(matrix.storage, torch.dtype)}
    if dense and any(isinstance(matrix.storage, str) for matrix in matrices):
        raise ModelError(f"{next(iter(dense))} is not quantized, but a matrix that runs fused with it is")
    return reduce(torch.promote_types, set(dense.values())) if dense else matrices[0].storage


def equal(first: StoredMatrix, second: StoredMatrix) -> bool:
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b) for a, b in pairs)
