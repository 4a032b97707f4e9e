"""Where weights come from: matrices that are read a few rows at a time, and random ones for benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from unmask.errors import ModelError
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.interface import Matrix, Storage

PIECE = 2**21  # elements read at once

Reader = Callable[[range, range], Matrix]  # of these rows and columns


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """A matrix that has not been read yet."""

    name: str
    shape: tuple[int, int]
    storage: Storage
    read: Reader

    def pieces(self, rows: range | None = None, columns: range | None = None) -> Iterator[Matrix]:
        """Reads these rows and columns, by default all, a few rows at a time."""
        rows, columns = rows or range(self.shape[0]), columns or range(self.shape[1])
        height = max(1, PIECE // len(columns) // 64) * 64
        return (self.read(rows[start : start + height], columns) for start in range(0, len(rows), height))


class Source(ABC):
    """Where a loader gets tensors. Asking for one checks its shape and marks it as used, and reads nothing yet."""

    names: frozenset[str] = frozenset()  # of its tensors

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cpu") if device.type == "meta" else device  # where it quantizes and draws

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that a model can do without is there."""

    def has_any_form(self, name: str) -> bool:
        """Like `has`, but a weight also counts under the name that compressed-tensors gives its packed codes."""
        return self.has(name) or self.has(f"{name}_packed")

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        """A tensor that is read whole. `dummy` is its value among dummy weights, where None is random."""

    @abstractmethod
    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        """A module's weight, as it is stored."""

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        """Some rows of one expert, in a tensor that `has` reports and that holds all experts."""
        raise NotImplementedError

    def check_all_used(self) -> None:  # noqa: B027 - only a checkpoint can have tensors left over
        """Refuses a checkpoint with tensors that the model did not ask for."""

    def quantized(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> list[StoredMatrix]:
        """Quantizes matrices that are joined into one weight. They are rounded only as they are read."""
        if (width := fused[0].shape[1]) % format.group and not format.ragged:
            name = fused[0].name
            raise ModelError(f"{name} has {width} columns, and {format.name} needs a multiple of {format.group}")
        readers = zip(fused, self._rounding(fused, format), strict=True)
        return [StoredMatrix(matrix.name, matrix.shape, format.name, read) for matrix, read in readers]

    def _rounding(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> list[Reader]:
        def dense(piece: Matrix) -> Tensor:
            assert isinstance(piece, Tensor)
            return piece.to(self._device)

        @cache
        def row_largest(matrix: StoredMatrix) -> Tensor:
            by_row = torch.cat([dense(piece).abs().amax(1) for piece in matrix.pieces()])
            if not by_row.isfinite().all():
                raise ModelError(f"{matrix.name} holds values that are not finite, so it cannot be quantized")
            return by_row

        def read(matrix: StoredMatrix, rows: range, columns: range) -> Matrix:
            largest = torch.cat([row_largest(each) for each in (fused if format.shares_scale else [matrix])]).max()
            piece = dense(matrix.read(rows, columns))
            return format.quantize(piece, row_largest(matrix)[rows.start : rows.stop], largest)

        return [partial(read, matrix) for matrix in fused]


class DummySource(Source):
    """Random weights that depend only on their names."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(device)
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        return lambda: self._dense(shape, self._generator(name)) if dummy is None else torch.full(shape, dummy)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        def read(rows: range, columns: range) -> Matrix:
            return self._dense((len(rows), len(columns)), self._generator(module, rows, columns))

        return StoredMatrix(module, shape, self._dtype, read)

    def _rounding(self, fused: Sequence[StoredMatrix], format: WeightFormat) -> list[Reader]:
        def read(name: str, rows: range, columns: range) -> Matrix:
            return format.random(len(rows), len(columns), self._generator(name, rows, columns))

        return [partial(read, matrix.name) for matrix in fused]

    def _generator(self, *words: object) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(xxh32_intdigest(" ".join(map(str, words)).encode()))

    def _dense(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        values = torch.empty(shape, device=self._device).uniform_(-0.035, 0.035, generator=generator)
        return values.to(self._dtype)  # a standard deviation of 0.02
