"""The int8 weight format: a signed byte for each weight and a float32 scale for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.kernels.formats.base import QuantizedTensor, WeightFormat, scale_for

MAX_CODE = 127


@dataclass(frozen=True, slots=True)
class Int8Tensor(QuantizedTensor):
    """Its values are code x row scale."""

    codes: Tensor  # int8 [..., out, in]. Rounding here gives no -128, but a checkpoint may hold it
    row_scales: Tensor  # float32 [..., out]

    def dequantize(self) -> Tensor:
        return self.codes * self.row_scales[..., None]


class Int8(WeightFormat):
    name = "int8"
    shares_scale = False

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Int8Tensor:
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        return Int8Tensor(codes, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Int8Tensor:
        scales = scale_for(row_largest, MAX_CODE)
        return Int8Tensor((piece / scales[:, None]).round_().to(torch.int8), scales)
