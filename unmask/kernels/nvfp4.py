"""The NVFP4 weight format: 4-bit codes, a float8 scale per 16 columns and a float32 scale per matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bits 0 to 2 of a code; bit 3 is the sign
MAX_GROUP_SCALE = 448.0
MIN_GROUP_SCALE = 2.0**-9

_VALUES = torch.tensor(MAGNITUDES + tuple(-m for m in MAGNITUDES))
# Both values of each byte as one int64, so that decoding is a single gather.
_PAIRS = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1).view(torch.int64).flatten()


@dataclass(frozen=True, slots=True)
class NVFP4Tensor:
    """A matrix [out, in], or a stack [experts, out, in], whose values are code x group scale x row scale."""

    codes: Tensor  # uint8 [..., out, in / 2], the even column in the low nibble
    group_scales: Tensor  # uint8 [..., out, in / 16], the bits of a float8 E4M3
    row_scales: Tensor  # float32 [..., out]: the matrix scale, per row because fused matrices each have their own

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 2)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.group_scales.nbytes + self.row_scales.nbytes

    def __getitem__(self, index: int | slice | Tensor) -> "NVFP4Tensor":
        return NVFP4Tensor(self.codes[index], self.group_scales[index], self.row_scales[index])

    def dequantize(self) -> Tensor:
        """The dense float32 values."""
        values = _PAIRS.to(self.codes.device).index_select(0, self.codes.flatten().int()).view(torch.float32)
        scales = self.group_scales.view(torch.float8_e4m3fn).float() * self.row_scales[..., None]
        return values.view(*scales.shape, GROUP).mul_(scales[..., None]).view(self.shape)


def matrix_scale(largest: Tensor) -> Tensor:
    """The scale that maps a matrix's largest magnitude to the largest NVFP4 value."""
    return torch.where(largest > 0, largest.float() / (MAGNITUDES[-1] * MAX_GROUP_SCALE), 1.0)


def quantize(weight: Tensor, scale: Tensor | None = None) -> NVFP4Tensor:
    """Rounds [out, in] to the nearest NVFP4 values. Give `scale` when these rows are part of a larger matrix."""
    rows, columns = weight.shape
    groups = weight.float().reshape(rows, columns // GROUP, GROUP)
    largest = groups.abs().amax(dim=-1)
    if scale is None:
        scale = matrix_scale(largest.max())
    group_scales = (largest / MAGNITUDES[-1] / scale).clamp(MIN_GROUP_SCALE, MAX_GROUP_SCALE).to(torch.float8_e4m3fn)
    scaled = (groups / (group_scales.float() * scale)[..., None]).view(rows, columns)
    magnitude = scaled.abs()
    codes = scaled.signbit().to(torch.uint8) << 3
    for code in range(1, len(MAGNITUDES)):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += magnitude > midpoint if code % 2 else magnitude >= midpoint  # ties go to the even code
    return NVFP4Tensor(codes[:, ::2] | codes[:, 1::2] << 4, group_scales.view(torch.uint8), scale.repeat(rows))
