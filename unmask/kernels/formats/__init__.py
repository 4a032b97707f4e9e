"""The formats of quantized weights, each in a file of its own."""

from unmask.errors import ParameterError
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.formats.fp8 import FP8, BlockFP8
from unmask.kernels.formats.int8 import Int8
from unmask.kernels.formats.nvfp4 import NVFP4

DEFAULT_FORMAT = "nvfp4"
_FORMATS: dict[str, WeightFormat] = {format.name: format for format in (FP8(), BlockFP8(), Int8(), NVFP4())}


def all_formats() -> dict[str, WeightFormat]:
    return _FORMATS


def format_named(name: str) -> WeightFormat:
    if name not in all_formats():
        known = ", ".join(map(repr, all_formats()))
        raise ParameterError("quantization", f"quantization must be one of {known}; got {name!r}")
    return all_formats()[name]
