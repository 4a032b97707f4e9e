"""The int8 weight format: a signed byte for each weight and a float32 scale for each row."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats.base import CheckpointLayout, QuantizedTensor, Reader, WeightFormat, scale_for
from unmask.kernels.formats.layouts import COMPRESSED_TENSORS, PER_CHANNEL, Scaling, byte_scaling, compressed_tensors

if TYPE_CHECKING:
    from unmask.models.loading.checkpoint import Checkpoint
    from unmask.models.loading.folder import Config

MAX_CODE = 127


@dataclass(frozen=True, slots=True)
class Int8Tensor(QuantizedTensor):
    """Its values are code x row scale."""

    codes: Tensor  # int8 [..., out, in]. Rounding here gives no -128, but a checkpoint may hold it
    row_scales: Tensor  # float32 [..., out]

    def dequantize(self) -> Tensor:
        return self.codes * self.row_scales[..., None]


@dataclass
class Layout(CheckpointLayout):
    """compressed-tensors' two layouts: plain int8, or `packed` with 128 added and four values to an int32."""

    scaling: Scaling
    packed: bool
    storage = "int8"
    unused = ("input_scale", "input_zero_point", "output_scale")
    # vLLM takes the plain layout only with int8 activations, which need smoothing.
    declaration = compressed_tensors(
        "pack-quantized", {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    )

    def open(self, checkpoint: "Checkpoint", module: str, shape: tuple[int, int]) -> Reader | None:
        name = f"{module}.weight_packed" if self.packed else f"{module}.weight"
        if not (checkpoint.has(f"{module}.weight_scale") or checkpoint.stored_as(name, "I8", "I32")):
            return None
        scales = self.scaling.open(checkpoint, f"{module}.weight_scale", shape)
        if not self.packed:
            codes = checkpoint.take(name, [shape], ["I8"])
            return lambda rows, columns: Int8Tensor(codes.piece(rows, columns), scales(rows)[:, 0])
        words = checkpoint.take(name, [(shape[0], -(-shape[1] // 4))], ["I32"])
        checkpoint.take(f"{module}.weight_shape", [(2,)], ["I64", "I32"])

        def read(rows: range, columns: range) -> Int8Tensor:
            offset = words.read(slice(rows.start, rows.stop)).view(torch.int8)[:, columns.start : columns.stop]
            return Int8Tensor(offset ^ -128, scales(rows)[:, 0])

        return read

    def tensors(self, matrix: Int8Tensor) -> dict[str, Tensor]:
        return {
            "weight_packed": F.pad(matrix.codes ^ -128, (0, -matrix.shape[1] % 4)).view(torch.int32),
            "weight_scale": matrix.row_scales[:, None],
            "weight_shape": torch.tensor(matrix.shape),
        }


class Int8(WeightFormat):
    name = "int8"
    shares_scale = False
    layouts = MappingProxyType({COMPRESSED_TENSORS: Layout(PER_CHANNEL, packed=True)})
    weight_types = MappingProxyType(
        {"cpu": "unmask.kernels.cpu.weights:Int8Panels", "triton": "unmask.kernels.triton.packed:PackedBytes"}
    )

    def detect(self, method: str, settings: "Config") -> CheckpointLayout | None:
        stored = settings.get("format", "") if method == COMPRESSED_TENSORS else None
        if stored not in ("int-quantized", "naive-quantized", "pack-quantized"):
            return None
        scaling = byte_scaling(settings, "int")
        if scaling and scaling.columns:
            raise ModelError(f"{settings.name} declares int8 in groups; only per tensor or per channel is supported")
        return Layout(scaling, packed=stored == "pack-quantized") if scaling else None

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Int8Tensor:
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        return Int8Tensor(codes, torch.empty(shape[:-1], dtype=torch.float32, device=device))

    def quantize(self, piece: Tensor, row_largest: Tensor, largest: Tensor) -> Int8Tensor:
        scales = scale_for(row_largest, MAX_CODE)
        return Int8Tensor((piece / scales[:, None]).round_().to(torch.int8), scales)
