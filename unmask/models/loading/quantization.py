"""Finds the format and layout that a folder declares for its quantized weights."""

from unmask.errors import ModelError
from unmask.kernels.formats import all_formats
from unmask.kernels.formats.base import CheckpointLayout
from unmask.models.loading.folder import ModelFolder

FORMAT_KEY = "unmask_format"
FORMAT_VERSION = 1  # of the checkpoints that `unmask quantize` writes


def declared_layout(folder: ModelFolder) -> CheckpointLayout | None:
    """None for an unquantized model. A quantization that no format detects is refused by name."""
    declared = folder.config.section("quantization_config")
    modelopt = folder.read("hf_quant_config.json").section("quantization")
    if not declared and not modelopt:
        return None
    if (version := declared.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise ModelError(
            f"{folder.name} is in quantized format {version}; upgrade unmask, which reads {FORMAT_VERSION}"
        )
    method = declared.get("quant_method", "modelopt" if modelopt or "quant_algo" in declared else "unnamed")
    settings = (modelopt or declared.section("quantization") or declared) if method == "modelopt" else declared
    for format in all_formats().values():
        if layout := format.detect(method, settings):
            return layout
    name = f"{method} {settings.get('quant_algo') or settings.get('format') or ''}".rstrip()
    raise ModelError(
        f"{folder.name} is quantized as {name}, which is not supported; use an unquantized checkpoint, or one in "
        + " or ".join(all_formats())
    )
