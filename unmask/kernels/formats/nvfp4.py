"""The NVFP4 weight format: 4-bit codes, a float8 scale per 16 columns and a float32 scale per matrix."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unmask.kernels.formats.base import QuantizedTensor

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bits 0 to 2 of a code; bit 3 is the sign
MAX_GROUP_SCALE = 448.0
MIN_GROUP_SCALE = 2.0**-9
# The scales that a group tries, in float8 steps from the one that makes its largest value 6. The last two make it
# about 4, where codes lie closer. Trying all twelve from -3 to 8 takes only 3% more off SmolLM2's squared error.
SCALE_STEPS = (0, -1, 4, 5)

_VALUES = torch.tensor(MAGNITUDES + tuple(-m for m in MAGNITUDES))
# Both values of each byte as one int64, so that decoding is a single gather.
_PAIRS = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1).view(torch.int64).flatten()


@dataclass(frozen=True, slots=True)
class NVFP4Tensor(QuantizedTensor):
    """Its values are code x group scale x row scale."""

    name, group, bits, shares_scale = "nvfp4", GROUP, 4, True
    head = "int8"  # a 4-bit head alone costs SmolLM2 more than all of its 4-bit layers
    codes: Tensor  # uint8 [..., out, in / 2], the even column in the low nibble
    group_scales: Tensor  # uint8 [..., out, in / 16], the bits of a float8 E4M3
    row_scales: Tensor  # float32 [..., out]: the matrix scale, per row because fused matrices each have their own

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 2)

    def dequantize(self) -> Tensor:
        values = _PAIRS.to(self.codes.device).index_select(0, self.codes.flatten().int()).view(torch.float32)
        scales = self.group_scales.view(torch.float8_e4m3fn).float() * self.row_scales[..., None]
        return values.view(*scales.shape, GROUP).mul_(scales[..., None]).view(self.shape)

    @classmethod
    def empty(cls, shape: tuple[int, ...], device: torch.device) -> Self:
        *outer, columns = shape
        codes, groups = (torch.empty(*outer, columns // n, dtype=torch.uint8, device=device) for n in (2, GROUP))
        return cls(codes, groups, torch.empty(*outer, dtype=torch.float32, device=device))

    @classmethod
    def quantize(cls, piece: Tensor, row_largest: Tensor, largest: Tensor) -> "NVFP4Tensor":
        return quantize(piece, matrix_scale(largest), by_error=True)

    @classmethod
    def random(cls, rows: int, columns: int, generator: torch.Generator) -> Self:
        """Random codes, which are far quicker to make than rounded values."""
        words = torch.empty(rows, columns // GROUP, dtype=torch.int64, device=generator.device)
        codes = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
        ones = torch.full_like(words, 0x38, dtype=torch.uint8)  # 1.0 in E4M3
        return cls(codes, ones, torch.full((rows,), 0.007, device=words.device))


def matrix_scale(largest: Tensor) -> Tensor:
    """The scale that maps a matrix's largest magnitude to the largest NVFP4 value."""
    return torch.where(largest > 0, largest.float() / (MAGNITUDES[-1] * MAX_GROUP_SCALE), 1.0)


def _least_error(magnitudes: Tensor, group_scales: Tensor) -> Tensor:
    """For [..., 16] magnitudes over the matrix scale: the scale near each group's own with the least squared error."""
    tried = torch.stack([(group_scales.view(torch.uint8).short() + step).clamp(1, 0x7E) for step in SCALE_STEPS], -1)
    tried, errors = tried.to(torch.uint8), []
    scaled, nearest, carrier = (torch.empty_like(magnitudes) for _ in range(3))
    for scales in tried.view(torch.float8_e4m3fn).float().unbind(-1):
        torch.div(magnitudes, scales[..., None], out=scaled)
        # Adding 2**22 times a value's power of two, at least 1, leaves it the one bit of mantissa that a code has.
        torch.clamp(scaled, min=1, out=carrier).view(torch.int32).bitwise_and_(0x7F800000).add_(22 << 23)
        torch.add(scaled, carrier, out=nearest).sub_(carrier).clamp_(max=MAGNITUDES[-1])
        errors.append(nearest.sub_(scaled).square_().sum(-1) * scales.square())
    return tried.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))[..., 0].view(torch.float8_e4m3fn)


def quantize(weight: Tensor, scale: Tensor | None = None, by_error: bool = False) -> NVFP4Tensor:
    """Rounds [out, in] to the nearest NVFP4 values. Give `scale` when these rows are part of a larger matrix.

    A group's scale makes its largest value 6, or with `by_error` is chosen among `SCALE_STEPS`.
    """
    rows, columns = weight.shape
    groups = weight.float().reshape(rows, columns // GROUP, GROUP)
    largest = groups.abs().amax(dim=-1)
    if scale is None:
        scale = matrix_scale(largest.max())
    group_scales = (largest / MAGNITUDES[-1] / scale).clamp(MIN_GROUP_SCALE, MAX_GROUP_SCALE).to(torch.float8_e4m3fn)
    if by_error:
        group_scales = _least_error(groups.abs().div_(scale), group_scales)
    scaled = (groups / (group_scales.float() * scale)[..., None]).view(rows, columns)
    magnitude = scaled.abs()
    codes = scaled.signbit().to(torch.uint8) << 3
    for code in range(1, len(MAGNITUDES)):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += magnitude > midpoint if code % 2 else magnitude >= midpoint  # ties go to the even code
    return NVFP4Tensor(codes[:, ::2] | codes[:, 1::2] << 4, group_scales.view(torch.uint8), scale.repeat(rows))
