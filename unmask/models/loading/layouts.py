"""How checkpoints store quantized weights: each tool's tensors, and the config that declares them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats import FORMATS, fp8, nvfp4
from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor
from unmask.kernels.interface import Matrix
from unmask.models.loading.checkpoint import Checkpoint, CheckpointLayout, Reader
from unmask.models.loading.folder import Config, ModelFolder

FORMAT_KEY = "unmask_format"
# Of the checkpoints that `unmask quantize` writes. From 2 on, loading rounds a head that had to be stored unquantized.
FORMAT_VERSION = 2
COMPRESSED_TENSORS = "compressed-tensors"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_NVFP4 = {"num_bits": 4, "type": "float", "symmetric": True, "group_size": nvfp4.GROUP, "strategy": "tensor_group"}


@dataclass(frozen=True, slots=True)
class Scaling:
    """The rows and columns that share a scale. 0 is all of them."""

    rows: int
    columns: int

    def open(self, checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> Callable[[range], Tensor]:
        """Takes a matrix's scales, and returns what reads those of given rows, as float32 [rows, groups]."""
        height = self.rows or shape[0]
        down, across = -(-shape[0] // height), -(-shape[1] // (self.columns or shape[1]))
        shapes: list[tuple[int, ...]] = [(down, across)]
        if self.columns:
            shapes.append((down, 1, across, 1))  # ModelOpt's
        else:
            shapes += [(down,)] if self.rows else [(1,), ()]
        entry = checkpoint.take(name, shapes, ["F32", "BF16", "F16", "F8_E8M0"])

        def read(rows: range) -> Tensor:
            scales = entry.read(...).float().reshape(down, across)[torch.arange(rows.start, rows.stop) // height]
            if not (usable := scales.isfinite() & (scales >= 0)).all():
                raise ModelError(f"tensor {name} holds {scales[~usable][0].item()}, which is not a usable scale")
            return scales

        return read


PER_TENSOR, PER_CHANNEL = Scaling(0, 0), Scaling(1, 0)


def _compressed_tensors(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    """A `quantization_config` for compressed-tensors. It names the head, which in vLLM is no `Linear`."""
    group = {"targets": ["Linear", "lm_head"], "weights": weights, "input_activations": inputs}
    return {"format": format, "quantization_status": "compressed", "config_groups": {"group_0": group}}


class FP8Layout(CheckpointLayout):
    """The codes are `weight`. The scales are `weight_scale` or `weight_scale_inv`, and multiply under either name."""

    unused = ("input_scale", "activation_scale", "act_scale", "output_scale")
    # It declares dynamically scaled FP8 activations too, since vLLM cannot run FP8 experts without them.
    declaration = _compressed_tensors(
        "float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
    )

    def __init__(self, scaling: Scaling, usual: str = "weight_scale", fp8_activations: bool = True) -> None:
        self.fp8_activations = fp8_activations
        self.storage = "fp8_block" if scaling.columns else "fp8"
        self.scaling = scaling
        self._suffixes = usual, "weight_scale", "weight_scale_inv"

    def open(self, checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> Reader | None:
        names = [f"{module}.{suffix}" for suffix in self._suffixes]
        scales_name = next(filter(checkpoint.has, names), names[0])
        if not (checkpoint.stored_as(f"{module}.weight", "F8_E4M3") or checkpoint.has(scales_name)):
            return None
        stored = checkpoint.take(f"{module}.weight", [shape], ["F8_E4M3"])
        scales = self.scaling.open(checkpoint, scales_name, shape)

        def read(rows: range, columns: range) -> Matrix:
            codes = stored.piece(rows, columns).view(torch.uint8)
            if not self.scaling.columns:
                return FP8Tensor(codes, scales(rows)[:, 0])
            return BlockFP8Tensor(codes, scales(rows)[:, columns.start // fp8.GROUP : -(-columns.stop // fp8.GROUP)])

        return read

    def tensors(self, matrix: FP8Tensor) -> dict[str, Tensor]:
        return {"weight": matrix.codes.view(torch.float8_e4m3fn), "weight_scale": matrix.row_scales[:, None]}


@dataclass
class Int8Layout(CheckpointLayout):
    """compressed-tensors' two layouts: plain int8, or `packed` with 128 added and four values to an int32."""

    scaling: Scaling
    packed: bool
    storage = "int8"
    unused = ("input_scale", "input_zero_point", "output_scale")
    # vLLM takes the plain layout only with int8 activations, which need smoothing.
    declaration = _compressed_tensors(
        "pack-quantized", {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    )

    def open(self, checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> Reader | None:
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


@dataclass
class NVFP4Layout(CheckpointLayout):
    """The suffixes of a module's tensors, beside `weight_scale` for its groups."""

    codes: str
    matrix_scale: str
    divides: bool  # the matrix scale is stored as its reciprocal
    declaration: dict[str, Any]
    unused: tuple[str, ...] = ()  # the scale for quantized activations
    storage: str = "nvfp4"

    def open(self, checkpoint: Checkpoint, module: str, shape: tuple[int, int]) -> Reader | None:
        (height, width), scale_name = shape, f"{module}.{self.matrix_scale}"
        if not (checkpoint.stored_as(f"{module}.{self.codes}", "U8") or checkpoint.has(scale_name)):
            return None
        codes = checkpoint.take(f"{module}.{self.codes}", [(height, width // 2)], ["U8"])
        groups = checkpoint.take(f"{module}.weight_scale", [(height, -(-width // nvfp4.GROUP))], ["F8_E4M3"])
        scale = checkpoint.take(scale_name, [(), (1,)])

        def read(rows: range, columns: range) -> NVFP4Tensor:
            stored = scale.read(...).float().reshape(())
            factor = 1 / stored if self.divides else stored
            if not 0 <= factor < torch.inf:
                raise ModelError(f"tensor {scale_name} is {stored.item()}, which is not a usable scale")
            group_scales = groups.piece(rows, columns, nvfp4.GROUP).view(torch.uint8)
            return NVFP4Tensor(codes.piece(rows, columns, 2), group_scales, factor.repeat(len(rows)))

        return read

    def tensors(self, matrix: NVFP4Tensor) -> dict[str, Tensor]:
        scale = matrix.row_scales[0].clone()
        return {
            self.codes: matrix.codes,
            "weight_scale": matrix.group_scales.view(torch.float8_e4m3fn),
            self.matrix_scale: (1 / scale).reshape(1) if self.divides else scale,
        }


_WEIGHTS_ALONE = {"quant_algo": "W4A16_NVFP4", "group_size": nvfp4.GROUP}  # "NVFP4" promises activations' scales too
_PACKED = _compressed_tensors("nvfp4-pack-quantized", _NVFP4)
# What `unmask quantize` can write, by format and then by `quant_method`. A format's first layout is its default.
WRITTEN: dict[str, dict[str, CheckpointLayout]] = {
    "fp8": {COMPRESSED_TENSORS: FP8Layout(PER_CHANNEL)},
    "int8": {COMPRESSED_TENSORS: Int8Layout(PER_CHANNEL, packed=True)},
    "nvfp4": {
        "modelopt": NVFP4Layout("weight", "weight_scale_2", False, _WEIGHTS_ALONE, ("input_scale",)),
        COMPRESSED_TENSORS: NVFP4Layout("weight_packed", "weight_global_scale", True, _PACKED, ("input_global_scale",)),
    },
}
_MODELOPT_FP8 = {
    "FP8": FP8Layout(PER_TENSOR),
    "W8A16_FP8": FP8Layout(PER_TENSOR, fp8_activations=False),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8Layout(PER_CHANNEL),
    "FP8_PB_WO": FP8Layout(Scaling(fp8.GROUP, fp8.GROUP), fp8_activations=False),
}


def declared_layout(folder: ModelFolder) -> CheckpointLayout | None:
    """How the folder stores its quantized weights, or None if it has none. An unknown scheme is refused."""
    declared = _declaration(folder.config)
    modelopt = folder.read("hf_quant_config.json").section("quantization")
    if not declared and not modelopt:
        return None
    if (version := declared.get(FORMAT_KEY, FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        raise ModelError(
            f"{folder.name} is in quantized format {version}; upgrade unmask, which reads up to {FORMAT_VERSION}"
        )
    method = declared.get("quant_method", "modelopt" if modelopt or "quant_algo" in declared else "unnamed")
    if method == COMPRESSED_TENSORS and declared.get("format", "dense") == "dense" and not _quantizing_groups(declared):
        return None  # it is only about the KV cache, or about zeros that are stored like any other value
    settings = (modelopt or declared.section("quantization") or declared) if method == "modelopt" else declared
    if layout := _layout(method, settings):
        return layout
    name = f"{method} {settings.get('quant_algo') or settings.get('format') or ''}".rstrip()
    raise ModelError(
        f"{folder.name} is quantized as {name}, which is not supported; use an unquantized checkpoint, or one in "
        + " or ".join(FORMATS)
    )


def _declaration(config: Config) -> Config:
    """The config's quantization settings, wherever vLLM would find them. `compression_config` is an older key."""
    older = config.section("compression_config")
    if "config_groups" in older:
        older.setdefault("quant_method", COMPRESSED_TENSORS)
    places = config.section("quantization_config"), config.section("text_config").section("quantization_config")
    return next(filter(None, places), older if "quant_method" in older else places[0])


def _layout(method: str, settings: Config) -> CheckpointLayout | None:
    """None for a scheme that is not supported."""
    if method == "fp8":  # Both values of `activation_scheme`, dynamic and static, mean FP8 activations.
        settings.require(expert_dtype="fp8", **({} if settings.get("fmt") == "float8_e4m3fn" else {"fmt": "e4m3"}))
        if "weight_block_size" not in settings:
            return FP8Layout(PER_TENSOR)
        return FP8Layout(_for_fp8(_block_scaling(settings, "weight_block_size"), settings), "weight_scale_inv")
    if method == "modelopt":
        if (algorithm := settings.get("quant_algo", "")) in ("NVFP4", "W4A16_NVFP4"):
            return _nvfp4_layout(method, settings, [settings])
        return _MODELOPT_FP8.get(algorithm.upper())
    return _compressed_tensors_layout(settings) if method == COMPRESSED_TENSORS else None


def _compressed_tensors_layout(settings: Config) -> CheckpointLayout | None:
    stored, groups = settings.get("format", ""), _quantizing_groups(settings)
    weights = [group.section("weights") for group in groups]
    if stored == _PACKED["format"]:
        return _nvfp4_layout(COMPRESSED_TENSORS, settings, weights)
    if stored in ("float-quantized", "naive-quantized") and _are_bytes(weights, "float"):
        inputs = [group.section("input_activations") for group in groups]
        return FP8Layout(_for_fp8(_scaling(weights, settings), settings), fp8_activations=_are_bytes(inputs, "float"))
    if stored in ("int-quantized", "naive-quantized", "pack-quantized") and _are_bytes(weights, "int"):
        if (scaling := _scaling(weights, settings)).columns:
            raise ModelError(f"{settings.name} declares int8 in groups; only per tensor or per channel is supported")
        return Int8Layout(scaling, packed=stored == "pack-quantized")
    return None


def _nvfp4_layout(method: str, settings: Config, schemes: list[Config]) -> CheckpointLayout:
    if (sizes := {scheme.get("group_size", nvfp4.GROUP) for scheme in schemes}) - {nvfp4.GROUP}:
        raise ModelError(f"{settings.name} declares NVFP4 in groups of {sizes}; only {nvfp4.GROUP} is supported")
    return WRITTEN["nvfp4"][method]


def _quantizing_groups(settings: Config) -> list[Config]:
    """The groups of a compressed-tensors declaration that quantize their weights."""
    for key, what in (("transform_config", "config_groups"), ("sparsity_config", "targets")):
        if (section := settings.section(key)).get(what) and section.get("format") != "dense":
            raise ModelError(f"{section.name} is not supported")
    every = settings.section("config_groups")
    groups = [group for name in every if (group := every.section(name)).section("weights")]
    for group in groups:
        group.section("weights").require(symmetric=True, dynamic=False)
    return groups


def _are_bytes(schemes: list[Config], kind: str) -> bool:
    return {(scheme.get("type", "int"), scheme.get("num_bits", 8)) for scheme in schemes} == {(kind, 8)}


def _scaling(schemes: list[Config], settings: Config) -> Scaling:
    if len(scalings := set(map(_own_scaling, schemes))) > 1:
        raise ModelError(f"{settings.name} mixes strategies for its weights, which is not supported")
    return scalings.pop()


def _own_scaling(scheme: Config) -> Scaling:
    strategy = scheme.get("strategy", "group" if scheme.get("group_size", -1) > 0 else "tensor")
    if strategy == "block":
        return _block_scaling(scheme, "block_structure")
    if strategy == "group":
        return Scaling(1, scheme.size("group_size"))
    if strategy not in ("tensor", "channel"):
        raise ModelError(f"strategy {strategy!r} in {scheme.name} is not supported")
    return PER_TENSOR if strategy == "tensor" else PER_CHANNEL


def _block_scaling(settings: Config, key: str) -> Scaling:
    sizes = settings.typed(key, list)
    if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        raise ModelError(f"{key!r} in {settings.name} must be two positive integers; got {sizes}")
    return Scaling(*sizes)


def _for_fp8(scaling: Scaling, settings: Config) -> Scaling:
    if scaling.columns not in (0, fp8.GROUP):
        raise ModelError(f"{settings.name} has a scale for {scaling.columns} columns; only {fp8.GROUP} is supported")
    return scaling
