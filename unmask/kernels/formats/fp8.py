"""The FP8 weight formats: a float8 E4M3 for each weight, and a float32 scale for each row or group of columns."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.kernels.formats.base import QuantizedTensor, scale_for

GROUP = 128
MAX_VALUE = 448.0


def to_fp8(values: Tensor) -> Tensor:
    """The nearest float8 E4M3 values. It saturates, where a plain cast would give NaN."""
    return values.clamp(-MAX_VALUE, MAX_VALUE).to(torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class FP8Tensor(QuantizedTensor):
    """Its values are code x row scale."""

    name = "fp8"
    codes: Tensor  # uint8 [..., out, in], the bits of a float8 E4M3 that is not NaN
    row_scales: Tensor  # float32 [..., out]

    def dequantize(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float().mul_(self.row_scales[..., None])

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        codes = torch.empty(shape, dtype=torch.uint8, device=device)
        return cls(codes, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    @classmethod
    def quantize(cls, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Self:
        scales = scale_for(row_largest, MAX_VALUE)
        return cls(to_fp8(piece / scales[:, None]).view(torch.uint8), scales)


@dataclass(frozen=True, slots=True)
class BlockFP8Tensor(QuantizedTensor):
    """Its values are code x group scale."""

    name, group, ragged = "fp8_block", GROUP, True
    codes: Tensor  # uint8 [..., out, in], the bits of a float8 E4M3 that is not NaN
    group_scales: Tensor  # float32 [..., out, ceil(in / 128)]: per row, since a shard or a fusion may cut a block

    def dequantize(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float().mul_(_by_column(self.group_scales, self.shape[-1]))

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        scales = torch.empty(*shape[:-1], -(-shape[-1] // GROUP), dtype=torch.float32, device=device)
        return cls(torch.empty(shape, dtype=torch.uint8, device=device), scales)

    @classmethod
    def quantize(cls, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Self:
        width = piece.shape[1]
        scales = scale_for(F.pad(piece.abs(), (0, -width % GROUP)).unflatten(1, (-1, GROUP)).amax(2), MAX_VALUE)
        return cls(to_fp8(piece / _by_column(scales, width)).view(torch.uint8), scales)


def _by_column(group_scales: Tensor, width: int) -> Tensor:
    return group_scales.repeat_interleave(GROUP, dim=-1)[..., :width]
