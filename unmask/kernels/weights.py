"""A weight kept in the row-major layout that checkpoints use."""

import torch

from unmask.kernels.interface import Matrix, Storage, Weight
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor


class PlainWeight(Weight):
    def __init__(self, shape: tuple[int, ...], storage: Storage, device: torch.device) -> None:
        self.shape = shape
        self.data: Matrix
        if isinstance(storage, torch.dtype):
            self.data = torch.empty(shape, dtype=storage, device=device)
        else:
            *outer, columns = shape
            self.data = NVFP4Tensor(
                torch.empty(*outer, columns // 2, dtype=torch.uint8, device=device),
                torch.empty(*outer, columns // GROUP, dtype=torch.uint8, device=device),
                torch.empty(*outer, dtype=torch.float32, device=device),
            )

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def write(self, start: int, rows: Matrix, expert: int = 0) -> None:
        matrix = self.data[expert] if len(self.shape) == 3 else self.data
        target = matrix[start : start + rows.shape[0]]
        if isinstance(target, NVFP4Tensor):
            assert isinstance(rows, NVFP4Tensor)
            target.codes.copy_(rows.codes)
            target.group_scales.copy_(rows.group_scales)
            target.row_scales.copy_(rows.row_scales)
        else:
            assert isinstance(rows, torch.Tensor)
            target.copy_(rows)


def plain(weight: Weight) -> Matrix:
    """The tensor behind a weight that was made as a `PlainWeight`."""
    assert isinstance(weight, PlainWeight)
    return weight.data
