"""What a format of quantized weights defines: its tensor, and how values are rounded to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor


def scale_for(largest: Tensor, top: float) -> Tensor:
    """The float32 scales under which these magnitudes become `top`. They are never 0, so they can divide."""
    return torch.where(largest > 0, (largest.float() / top).clamp(min=torch.finfo(torch.float32).tiny), 1.0)


@dataclass(frozen=True, slots=True)
class QuantizedTensor(ABC):
    """A matrix [out, in], or a stack [experts, out, in]. Every field is a tensor that starts with [..., out]."""

    codes: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized values."""
        return tuple(self.codes.shape)

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The dense float32 values, which the reference backend multiplies."""

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        return type(self)(*(tensor[index] for tensor in self.tensors))

    def copy_(self, source: Self) -> None:
        for own, other in zip(self.tensors, source.tensors, strict=True):
            own.copy_(other)

    @classmethod
    def cat(cls, pieces: Sequence[Self]) -> Self:
        return cls(*(torch.cat(parts) for parts in zip(*(piece.tensors for piece in pieces), strict=True)))


class WeightFormat(ABC):
    """A way to store weights in fewer bits, such as int8 or NVFP4."""

    name: str  # as the `quantization` option and `Kernels.new_weight` take it
    group: int = 1  # columns that are stored together: a width, and a shard's, is a multiple of it
    bits: int = 8  # of a code. Under 8, a family may keep the matrices that suffer most as they are
    head: str | None = None  # the format that it gives a model's head, if not itself
    shares_scale: bool = True  # `quantize` uses `largest`, so matrices that run fused can only be rounded together
    ragged: bool = False  # a whole matrix's last group may be short

    @abstractmethod
    def empty(self, shape: tuple[int, ...], device: torch.device) -> QuantizedTensor:
        """An uninitialized quantized tensor of this shape."""

    @abstractmethod
    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> QuantizedTensor:
        """Rounds some rows and columns of a matrix, given the largest magnitude of each whole row and of it all.

        Matrices that run fused count as one, since other engines keep a single matrix scale for them.
        """

    def random(self, rows: int, columns: int, generator: torch.Generator) -> QuantizedTensor:
        """Dummy weights with a standard deviation of about 0.02."""
        values = torch.randn(rows, columns, generator=generator, device=generator.device) * 0.02
        return self.quantize(values, values.abs().amax(1), values.abs().max())
