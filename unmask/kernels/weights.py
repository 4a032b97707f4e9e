"""A weight kept in the row-major layout that checkpoints use."""

from typing import Any

import torch

from unmask.kernels.formats import format_named
from unmask.kernels.interface import Matrix, Storage, Weight


class PlainWeight(Weight):
    def __init__(self, shape: tuple[int, ...], storage: Storage, device: torch.device) -> None:
        self.shape = shape
        self.data: Matrix = (
            format_named(storage).empty(shape, device)
            if isinstance(storage, str)
            else torch.empty(shape, dtype=storage, device=device)
        )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        matrix: Any = self.data[expert] if len(self.shape) == 3 else self.data  # of the same kind as `rows`
        matrix[start : start + rows.shape[0]].copy_(rows)


def plain(weight: Weight) -> Matrix:
    """The tensor behind a weight that was made as a `PlainWeight`."""
    assert isinstance(weight, PlainWeight)
    return weight.data
