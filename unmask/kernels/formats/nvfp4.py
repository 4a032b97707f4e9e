"""The NVFP4 weight format: 4-bit codes, a float8 scale per 16 columns and a float32 scale per matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats.base import CheckpointLayout, QuantizedTensor, WeightFormat

if TYPE_CHECKING:
    from unmask.models.loading.checkpoint import Checkpoint
    from unmask.models.loading.folder import Config

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bits 0 to 2 of a code; bit 3 is the sign
MAX_GROUP_SCALE = 448.0
MIN_GROUP_SCALE = 2.0**-9

_VALUES = torch.tensor(MAGNITUDES + tuple(-m for m in MAGNITUDES))
# Both values of each byte as one int64, so that decoding is a single gather.
_PAIRS = torch.stack([_VALUES.repeat(16), _VALUES.repeat_interleave(16)], dim=1).view(torch.int64).flatten()


@dataclass(frozen=True, slots=True)
class NVFP4Tensor(QuantizedTensor):
    """Its values are code x group scale x row scale."""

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


@dataclass
class Layout(CheckpointLayout):
    """The suffixes of a module's tensors, beside `weight_scale` for its groups."""

    codes: str
    matrix_scale: str
    divides: bool  # the matrix scale is stored as its reciprocal
    declared: dict[str, Any]
    unused: tuple[str, ...] = ()  # the scale for quantized activations
    storage: str = "nvfp4"

    def holds(self, checkpoint: "Checkpoint", module: str) -> bool:
        codes = checkpoint.entries.get(f"{module}.{self.codes}")
        return (codes is not None and codes.dtype == "U8") or checkpoint.has(f"{module}.{self.matrix_scale}")

    def open(
        self, checkpoint: "Checkpoint", module: str, shape: tuple[int, int]
    ) -> Callable[[range, range], NVFP4Tensor]:
        (height, width), scale_name = shape, f"{module}.{self.matrix_scale}"
        codes = checkpoint.take(f"{module}.{self.codes}", [(height, width // 2)], ["U8"])
        groups = checkpoint.take(f"{module}.weight_scale", [(height, -(-width // GROUP))], ["F8_E4M3"])
        scale = checkpoint.take(scale_name, [(), (1,)])

        def read(rows: range, columns: range) -> NVFP4Tensor:
            stored = scale.read(...).float().reshape(())
            factor = 1 / stored if self.divides else stored
            if not 0 <= factor < torch.inf:
                raise ModelError(f"tensor {scale_name} is {stored.item()}, which is not a usable scale")
            group_scales = groups.piece(rows, columns, GROUP).view(torch.uint8)
            return NVFP4Tensor(codes.piece(rows, columns, 2), group_scales, factor.repeat(len(rows)))

        return read

    def tensors(self, matrix: NVFP4Tensor) -> dict[str, Tensor]:
        scale = matrix.row_scales[0].clone()
        return {
            self.codes: matrix.codes,
            "weight_scale": matrix.group_scales.view(torch.float8_e4m3fn),
            self.matrix_scale: (1 / scale).reshape(1) if self.divides else scale,
        }

    def declaration(self) -> dict[str, Any]:
        return self.declared


_WEIGHTS = {"num_bits": 4, "type": "float", "symmetric": True, "group_size": GROUP, "strategy": "tensor_group"}
_PACKED = {
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
}
MODELOPT = Layout("weight", "weight_scale_2", False, {"quant_algo": "NVFP4", "group_size": GROUP}, ("input_scale",))
COMPRESSED_TENSORS = Layout("weight_packed", "weight_global_scale", True, _PACKED, ("input_global_scale",))


class NVFP4(WeightFormat):
    name = "nvfp4"
    group = GROUP
    layouts = MappingProxyType({"modelopt": MODELOPT, "compressed-tensors": COMPRESSED_TENSORS})
    weight_types = MappingProxyType(
        {"cpu": "unmask.kernels.cpu.nvfp4:NVFP4Panels", "triton": "unmask.kernels.triton.packed:PackedWeight"}
    )

    def detect(self, method: str, settings: "Config") -> CheckpointLayout | None:
        if method == "modelopt" and settings.get("quant_algo") in ("NVFP4", "W4A16_NVFP4"):
            sizes = {settings.get("group_size", GROUP)}
        elif method == "compressed-tensors" and settings.get("format") == _PACKED["format"]:
            groups = settings.section("config_groups")
            sizes = {groups.section(name).section("weights").get("group_size", GROUP) for name in groups}
        else:
            return None
        if sizes - {GROUP}:
            raise ModelError(f"{settings.name} declares NVFP4 in groups of {sizes}; only {GROUP} is supported")
        return self.layouts[method]

    def empty(self, shape: tuple[int, ...], device: torch.device) -> NVFP4Tensor:
        *outer, columns = shape
        codes, groups = (torch.empty(*outer, columns // n, dtype=torch.uint8, device=device) for n in (2, GROUP))
        return NVFP4Tensor(codes, groups, torch.empty(*outer, dtype=torch.float32, device=device))

    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> NVFP4Tensor:
        return quantize(piece, matrix_scale(largest))

    def random(self, rows: int, columns: int, generator: torch.Generator) -> NVFP4Tensor:
        """Random codes, which are far quicker to make than rounded values."""
        words = torch.empty(rows, columns // GROUP, dtype=torch.int64, device=generator.device)
        codes = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
        ones = torch.full_like(words, 0x38, dtype=torch.uint8)  # 1.0 in E4M3
        return NVFP4Tensor(codes, ones, torch.full((rows,), 0.007, device=words.device))


FORMATS = [NVFP4()]
