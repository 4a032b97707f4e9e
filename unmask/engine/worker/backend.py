"""Chooses the kernels for a model, and with them whether its activations are quantized."""

from unmask.config.engine import EngineConfig
from unmask.kernels.interface import Kernels
from unmask.kernels.select import select_kernels
from unmask.models.loading.files import declared_layout
from unmask.models.loading.folder import ModelFolder


def kernels_for(config: EngineConfig, folder: ModelFolder) -> Kernels:
    """Unless the config says otherwise, FP8 weights meet FP8 activations wherever the hardware multiplies those."""
    kernels = select_kernels(config.device, config.dtype, config.backend)
    quantize = config.quantize_activations
    if quantize is None:
        quantize = kernels.multiplies_fp8 and _made_for_fp8_activations(config, folder)
    return kernels.configure(quantize, config.kv_cache_dtype)


def _made_for_fp8_activations(config: EngineConfig, folder: ModelFolder) -> bool:
    """A quantized checkpoint says so itself, and `quantization` does not change it."""
    layout = declared_layout(folder)
    return layout.fp8_activations if layout else config.quantization in ("fp8", "fp8_block")
