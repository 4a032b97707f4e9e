"""Finds the format and layout that a folder declares for its quantized weights."""

from unmask.errors import ModelError
from unmask.kernels.formats import all_formats
from unmask.kernels.formats.base import CheckpointLayout
from unmask.kernels.formats.layouts import COMPRESSED_TENSORS, weight_schemes
from unmask.models.loading.folder import Config, ModelFolder

FORMAT_KEY = "unmask_format"
# Of the checkpoints that `unmask quantize` writes. From 2 on, loading rounds a head that had to be stored unquantized.
FORMAT_VERSION = 2


def rounds_the_rest(folder: ModelFolder) -> bool:
    """Whether loading must quantize what `unmask quantize` had to store unquantized, such as a tied head."""
    return folder.config.section("quantization_config").get(FORMAT_KEY) == FORMAT_VERSION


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
    if method == COMPRESSED_TENSORS and declared.get("format", "dense") == "dense" and not weight_schemes(declared):
        return None  # it is only about the KV cache, or about zeros that are stored like any other value
    settings = (modelopt or declared.section("quantization") or declared) if method == "modelopt" else declared
    for format in all_formats().values():
        if layout := format.detect(method, settings):
            return layout
    name = f"{method} {settings.get('quant_algo') or settings.get('format') or ''}".rstrip()
    raise ModelError(
        f"{folder.name} is quantized as {name}, which is not supported; use an unquantized checkpoint, or one in "
        + " or ".join(all_formats())
    )


def _declaration(config: Config) -> Config:
    """The config's quantization settings, wherever vLLM would find them. `compression_config` is an older key."""
    older = config.section("compression_config")
    if "config_groups" in older:
        older.setdefault("quant_method", COMPRESSED_TENSORS)
    places = config.section("quantization_config"), config.section("text_config").section("quantization_config")
    return next(filter(None, places), older if "quant_method" in older else places[0])
