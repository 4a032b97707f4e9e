"""Where weights come from: matrices that are read a few rows at a time, and random ones for benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from unmask.errors import ModelError
from unmask.kernels import nvfp4
from unmask.kernels.interface import Matrix, Storage
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor

PIECE = 2**21  # elements read at once


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """A matrix that has not been read yet."""

    name: str
    shape: tuple[int, int]
    storage: Storage
    read: Callable[[range, range], Matrix]  # these rows and columns

    def pieces(self, rows: range, columns: range) -> Iterator[Matrix]:
        height = max(1, PIECE // len(columns) // 64) * 64
        return (self.read(rows[start : start + height], columns) for start in range(0, len(rows), height))


def quantized(matrix: StoredMatrix, device: torch.device) -> StoredMatrix:
    """The matrix, rounded to NVFP4 on `device` as it is read."""
    height, width = matrix.shape
    if width % GROUP:
        raise ModelError(f"{matrix.name} has {width} columns, and NVFP4 needs a multiple of {GROUP}")

    def dense(piece: Matrix) -> Tensor:
        assert isinstance(piece, Tensor)
        return piece.to(device)

    @cache
    def scale() -> Tensor:
        largest = torch.stack([dense(piece).abs().max() for piece in matrix.pieces(range(height), range(width))]).max()
        if not largest.isfinite():
            raise ModelError(f"{matrix.name} holds values that are not finite, so it cannot be quantized")
        return nvfp4.matrix_scale(largest)

    def read(rows: range, columns: range) -> Matrix:
        return nvfp4.quantize(dense(matrix.read(rows, columns)), scale())

    return StoredMatrix(matrix.name, matrix.shape, "nvfp4", read)


class Source(ABC):
    """Asking for a tensor checks its presence and shape, and marks it as used. Reading comes later."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a tensor that a model can do without is there."""

    @abstractmethod
    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        """A tensor that is read whole. `dummy` is its value among dummy weights, where None is random."""

    @abstractmethod
    def matrix(self, module: str, shape: tuple[int, int], quantize: bool) -> StoredMatrix:
        """A module's weight, as NVFP4 if it is stored so or `quantize` is set."""

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        """Some rows of one expert, in a tensor that `has` reports and that holds all experts."""
        raise NotImplementedError

    def check_all_used(self) -> None:  # noqa: B027 - only a checkpoint can have tensors left over
        """Refuses a checkpoint with tensors that the model did not ask for."""


class DummySource(Source):
    """Random weights that depend only on their names."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = torch.device("cpu") if device.type == "meta" else device

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        return lambda: self._dense(name, shape) if dummy is None else torch.full(shape, dummy)

    def matrix(self, module: str, shape: tuple[int, int], quantize: bool) -> StoredMatrix:
        def read(rows: range, columns: range) -> Matrix:
            return (self._packed if quantize else self._dense)(f"{module} {rows} {columns}", (len(rows), len(columns)))

        if quantize:
            quantized(StoredMatrix(module, shape, self._dtype, read), self._device)  # for its check of the shape
        return StoredMatrix(module, shape, "nvfp4" if quantize else self._dtype, read)

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(xxh32_intdigest(name.encode()))

    def _dense(self, name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, device=self._device).uniform_(-0.035, 0.035, generator=self._generator(name))
        return values.to(self._dtype)  # a standard deviation of 0.02

    def _packed(self, name: str, shape: tuple[int, ...]) -> NVFP4Tensor:
        rows, columns = shape
        words = torch.empty(rows, columns // GROUP, dtype=torch.int64, device=self._device)
        codes = words.random_(-(2**63), None, generator=self._generator(name)).view(torch.uint8)
        ones = torch.full_like(words, 0x38, dtype=torch.uint8)  # 1.0 in E4M3
        return NVFP4Tensor(codes, ones, torch.full((rows,), 0.007, device=self._device))
