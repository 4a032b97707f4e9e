"""What a format of quantized weights defines: its fields, and how values are rounded to them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import torch
from torch import Tensor


def scale_for(largest: Tensor, top: float) -> Tensor:
    """The float32 scales under which these magnitudes become `top`. They are never 0, so they can divide."""
    return torch.where(largest > 0, (largest.float() / top).clamp(min=torch.finfo(torch.float32).tiny), 1.0)


@dataclass(frozen=True, slots=True)
class QuantizedTensor(ABC):
    """A matrix [out, in], or a stack [experts, out, in]. Each subclass is a format, such as int8 or NVFP4."""

    name: ClassVar[str]  # as the `quantization` option and `Kernels.new_weight` take it
    group: ClassVar[int] = 1  # columns that are stored together: a width, and a shard's, is a multiple of it
    bits: ClassVar[int] = 8  # of a code. Under 8, a family may keep the matrices that suffer most as they are
    head: ClassVar[str | None] = None  # the format that it gives a model's head, if not itself
    shares_scale: ClassVar[bool] = False  # `quantize` uses `largest`, so fused matrices are only rounded together
    ragged: ClassVar[bool] = False  # a whole matrix's last group may be short

    codes: Tensor  # This and every other field is a tensor that starts with [..., out].

    @classmethod
    @abstractmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        """An uninitialized tensor of this shape."""

    @classmethod
    @abstractmethod
    def quantize(cls, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Self:
        """Rounds some rows and columns of a matrix, given the largest magnitude of each whole row and of it all.

        Matrices that run fused count as one, since other engines keep a single matrix scale for them.
        """

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """Rounds a whole matrix."""
        row_largest = matrix.abs().amax(1)
        return cls.quantize(matrix, row_largest, row_largest.max())

    @classmethod
    def random(cls, rows: int, columns: int, generator: torch.Generator) -> Self:
        """Dummy weights with a standard deviation of about 0.02."""
        return cls.of(torch.randn(rows, columns, generator=generator, device=generator.device) * 0.02)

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


WeightFormat = type[QuantizedTensor]
