"""The formats of quantized weights, each in a file of its own."""

from unmask.errors import ParameterError
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.formats.fp8 import BlockFP8Tensor, FP8Tensor
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor

DEFAULT_FORMAT = "nvfp4"
FORMATS: dict[str, WeightFormat] = {kind.name: kind for kind in (FP8Tensor, BlockFP8Tensor, Int8Tensor, NVFP4Tensor)}


def format_named(name: str) -> WeightFormat:
    if name not in FORMATS:
        known = ", ".join(map(repr, FORMATS))
        raise ParameterError("quantization", f"quantization must be one of {known}; got {name!r}")
    return FORMATS[name]
