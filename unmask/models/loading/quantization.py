"""The two published layouts of NVFP4 checkpoints, and how a folder declares them."""

from dataclasses import dataclass

from unmask.errors import ModelError
from unmask.kernels.nvfp4 import GROUP
from unmask.models.loading.folder import Config, ModelFolder

FORMAT_KEY = "unmask_format"
FORMAT_VERSION = 1  # of the checkpoints that `unmask quantize` writes


@dataclass(frozen=True, slots=True)
class NVFP4Layout:
    """The suffixes of a quantized module's tensors."""

    name: str
    codes: str
    matrix_scale: str
    divides: bool  # the matrix scale is stored as its reciprocal
    input_scale: str  # for quantized activations, so W4A16 has no use for it
    group_scales: str = "weight_scale"


MODELOPT = NVFP4Layout("modelopt", "weight", "weight_scale_2", False, "input_scale")
COMPRESSED_TENSORS = NVFP4Layout(
    "compressed-tensors", "weight_packed", "weight_global_scale", True, "input_global_scale"
)
LAYOUTS = {layout.name: layout for layout in (MODELOPT, COMPRESSED_TENSORS)}


def declared_layout(folder: ModelFolder) -> NVFP4Layout | None:
    """None for an unquantized model. Any quantization other than NVFP4 is refused by name."""
    declared = folder.config.section("quantization_config")
    modelopt = folder.read("hf_quant_config.json").section("quantization")
    if not declared and not modelopt:
        return None
    if (version := declared.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ModelError(
            f"{folder.name} is in quantized format {version}; upgrade unmask, which reads {FORMAT_VERSION}"
        )
    method = declared.get("quant_method", "modelopt" if modelopt or "quant_algo" in declared else "unnamed")
    if method == "modelopt":
        settings = modelopt or declared.section("quantization") or declared
        kind, group_sizes = settings.get("quant_algo"), {settings.get("group_size", GROUP)}
        supported = kind in ("NVFP4", "W4A16_NVFP4")
    else:
        kind, group_sizes = declared.get("format"), _group_sizes(declared)
        supported = (method, kind) == ("compressed-tensors", "nvfp4-pack-quantized")
    if not supported or group_sizes - {GROUP}:
        name = " ".join(str(word) for word in (method, kind) if word)
        raise ModelError(
            f"{folder.name} is quantized as {name}{f' in groups of {group_sizes}' if supported else ''}, which is not "
            f"supported; use an unquantized checkpoint, or NVFP4 in groups of {GROUP}"
        )
    return LAYOUTS[method]


def _group_sizes(declared: Config) -> set[int]:
    groups = declared.section("config_groups")
    return {groups.section(name).section("weights").get("group_size", GROUP) for name in groups}
