"""The formats of quantized weights: a file each, found by the `FORMATS` that it lists."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from unmask.errors import ParameterError
from unmask.kernels.formats.base import WeightFormat

DEFAULT_FORMAT = "nvfp4"


@cache
def all_formats() -> dict[str, WeightFormat]:
    names = (module.name for module in iter_modules(__path__) if module.name not in ("base", "layouts"))
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {format.name: format for module in modules for format in module.FORMATS}


def format_named(name: str) -> WeightFormat:
    if name not in all_formats():
        known = ", ".join(map(repr, all_formats()))
        raise ParameterError("quantization", f"quantization must be one of {known}; got {name!r}")
    return all_formats()[name]
