"""The int8 weight format: a signed byte for each weight and a float32 scale for each row."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unmask.kernels.formats.base import QuantizedTensor, scale_for

MAX_CODE = 127


@dataclass(frozen=True, slots=True)
class Int8Tensor(QuantizedTensor):
    """Its values are code x row scale."""

    name = "int8"
    codes: Tensor  # int8 [..., out, in]. Rounding here gives no -128, but a checkpoint may hold it
    row_scales: Tensor  # float32 [..., out]

    def dequantize(self) -> Tensor:
        return self.codes * self.row_scales[..., None]

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        return cls(codes, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    @classmethod
    def quantize(cls, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Self:
        scales = scale_for(row_largest, MAX_CODE)
        return cls((piece / scales[:, None]).round_().to(torch.int8), scales)
