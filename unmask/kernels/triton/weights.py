"""What the layouts of quantized weights share."""

import torch
from torch import Tensor

from unmask.kernels.formats.nvfp4 import GROUP, NVFP4Tensor
from unmask.kernels.interface import Weight


class QuantizedWeight(Weight):
    """Its values are code x group scale x row scale, and a format may lack either scale."""

    format: str
    dtype: torch.dtype  # that of the activations
    codes: Tensor  # [experts, ..., out, some columns]
    group_scales: Tensor | None = None  # [experts, blocks of columns, out, ...], so that a tile's are adjacent
    row_scales: Tensor | None = None  # float32 [experts, out]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.codes, self.group_scales, self.row_scales

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def _fill(self, start: int, expert: int, *pieces: Tensor | None) -> None:
        """Writes a piece of each of `tensors`, from the output row `start` on."""
        for own, piece, axis in zip(self.tensors, pieces, (-2, 1, 0), strict=True):
            if own is not None and piece is not None:
                own[expert].narrow(axis, start, piece.shape[axis]).copy_(piece)


def unsigned_scales(rows: NVFP4Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Codes and group scales of the same values. A scale's sign, or its being zero, moves into its codes."""
    scales = rows.group_scales.to(device)
    codes, sizes = rows.codes.to(device).unflatten(1, (-1, GROUP // 2)), scales & 0x7F
    return ((codes ^ (scales >> 7)[..., None] * 0x88) * (sizes > 0)[..., None]).flatten(1), sizes
