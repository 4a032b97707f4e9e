"""The FP8 weight formats: a float8 E4M3 for each weight, and a float32 scale for each row or group of columns."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats.base import CheckpointLayout, QuantizedTensor, Reader, WeightFormat, scale_for
from unmask.kernels.formats.layouts import (
    COMPRESSED_TENSORS,
    PER_CHANNEL,
    PER_TENSOR,
    Scaling,
    block_scaling,
    byte_scaling,
    compressed_tensors,
    is_byte,
)

if TYPE_CHECKING:
    from unmask.models.loading.checkpoint import Checkpoint
    from unmask.models.loading.folder import Config

GROUP = 128
MAX_VALUE = 448.0
_BYTES = {"num_bits": 8, "type": "float", "symmetric": True}


def to_fp8(values: Tensor) -> Tensor:
    """The nearest float8 E4M3 values. It saturates, where a plain cast would give NaN."""
    return values.clamp(-MAX_VALUE, MAX_VALUE).to(torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class FP8Tensor(QuantizedTensor):
    """Its values are code x row scale."""

    codes: Tensor  # uint8 [..., out, in], the bits of a float8 E4M3 that is not NaN
    row_scales: Tensor  # float32 [..., out]

    def dequantize(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float().mul_(self.row_scales[..., None])


@dataclass(frozen=True, slots=True)
class BlockFP8Tensor(QuantizedTensor):
    """Its values are code x group scale."""

    codes: Tensor  # uint8 [..., out, in], the bits of a float8 E4M3 that is not NaN
    group_scales: Tensor  # float32 [..., out, ceil(in / 128)]: per row, since a shard or a fusion may cut a block

    def dequantize(self) -> Tensor:
        return self.codes.view(torch.float8_e4m3fn).float().mul_(_by_column(self.group_scales, self.shape[-1]))


def _by_column(group_scales: Tensor, width: int) -> Tensor:
    return group_scales.repeat_interleave(GROUP, dim=-1)[..., :width]


class Layout(CheckpointLayout):
    """The codes are `weight`. The scales are `weight_scale` or `weight_scale_inv`, and multiply under either name."""

    unused = ("input_scale", "activation_scale", "act_scale", "output_scale")
    # It declares dynamically scaled FP8 activations too, since vLLM cannot run FP8 experts without them.
    declaration = compressed_tensors(
        "float-quantized", _BYTES | {"strategy": "channel"}, _BYTES | {"strategy": "token", "dynamic": True}
    )

    def __init__(self, scaling: Scaling, usual: str = "weight_scale", fp8_activations: bool = True) -> None:
        self.fp8_activations = fp8_activations
        self.storage = "fp8_block" if scaling.columns else "fp8"
        self.scaling = scaling
        self._suffixes = usual, "weight_scale", "weight_scale_inv"

    def open(self, checkpoint: "Checkpoint", module: str, shape: tuple[int, int]) -> Reader | None:
        names = [f"{module}.{suffix}" for suffix in self._suffixes]
        scales_name = next(filter(checkpoint.has, names), names[0])
        if not (checkpoint.stored_as(f"{module}.weight", "F8_E4M3") or checkpoint.has(scales_name)):
            return None
        stored = checkpoint.take(f"{module}.weight", [shape], ["F8_E4M3"])
        scales = self.scaling.open(checkpoint, scales_name, shape)

        def read(rows: range, columns: range) -> QuantizedTensor:
            codes = stored.piece(rows, columns).view(torch.uint8)
            if not self.scaling.columns:
                return FP8Tensor(codes, scales(rows)[:, 0])
            return BlockFP8Tensor(codes, scales(rows)[:, columns.start // GROUP : -(-columns.stop // GROUP)])

        return read

    def tensors(self, matrix: FP8Tensor) -> dict[str, Tensor]:
        return {"weight": matrix.codes.view(torch.float8_e4m3fn), "weight_scale": matrix.row_scales[:, None]}


_MODELOPT = {
    "FP8": Layout(PER_TENSOR),
    "W8A16_FP8": Layout(PER_TENSOR, fp8_activations=False),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout(PER_CHANNEL),
    "FP8_PB_WO": Layout(Scaling(GROUP, GROUP), fp8_activations=False),
}


def _declared_layout(method: str, settings: "Config") -> Layout | None:
    if method == "fp8":  # Both values of `activation_scheme`, dynamic and static, mean FP8 activations.
        settings.require(expert_dtype="fp8", **({} if settings.get("fmt") == "float8_e4m3fn" else {"fmt": "e4m3"}))
        if "weight_block_size" in settings:
            return Layout(block_scaling(settings, "weight_block_size"), "weight_scale_inv")
        return Layout(PER_TENSOR)
    if method == "modelopt":
        return _MODELOPT.get(settings.get("quant_algo", "").upper())
    is_float = method == COMPRESSED_TENSORS and settings.get("format") in ("float-quantized", "naive-quantized")
    if not (is_float and (scaling := byte_scaling(settings, "float"))):
        return None
    groups = [settings.section("config_groups").section(name) for name in settings.section("config_groups")]
    inputs = [group.section("input_activations") for group in groups if group.section("weights")]
    return Layout(scaling, fp8_activations=all(is_byte(scheme, "float") for scheme in inputs))


class FP8(WeightFormat):
    name = "fp8"
    shares_scale = False
    layouts = MappingProxyType({COMPRESSED_TENSORS: Layout(PER_CHANNEL)})
    weight_types = MappingProxyType(
        {"cpu": "unmask.kernels.cpu.weights:FP8Panels", "triton": "unmask.kernels.triton.packed:PackedBytes"}
    )

    def detect(self, method: str, settings: "Config") -> CheckpointLayout | None:
        """The layouts of `BlockFP8` too."""
        if (layout := _declared_layout(method, settings)) and (columns := layout.scaling.columns) not in (0, GROUP):
            raise ModelError(f"{settings.name} has a scale for {columns} columns; only {GROUP} is supported")
        return layout

    def empty(self, shape: tuple[int, ...], device: torch.device) -> FP8Tensor:
        codes = torch.empty(shape, dtype=torch.uint8, device=device)
        return FP8Tensor(codes, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> FP8Tensor:
        scales = scale_for(row_largest, MAX_VALUE)
        return FP8Tensor(to_fp8(piece / scales[:, None]).view(torch.uint8), scales)


class BlockFP8(WeightFormat):
    name = "fp8_block"
    shares_scale = False
    group = GROUP
    ragged = True
    weight_types = MappingProxyType(
        {"cpu": "unmask.kernels.cpu.weights:BlockFP8Panels", "triton": "unmask.kernels.triton.packed:PackedBytes"}
    )

    def empty(self, shape: tuple[int, ...], device: torch.device) -> BlockFP8Tensor:
        scales = torch.empty(*shape[:-1], -(-shape[-1] // GROUP), dtype=torch.float32, device=device)
        return BlockFP8Tensor(torch.empty(shape, dtype=torch.uint8, device=device), scales)

    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> BlockFP8Tensor:
        width = piece.shape[1]
        scales = scale_for(F.pad(piece.abs(), (0, -width % GROUP)).unflatten(1, (-1, GROUP)).amax(2), MAX_VALUE)
        return BlockFP8Tensor(to_fp8(piece / _by_column(scales, width)).view(torch.uint8), scales)
