"""The former path of `unmask.kernels.formats.nvfp4`."""

from unmask.kernels.formats.nvfp4 import GROUP, NVFP4Tensor, quantize

__all__ = ["GROUP", "NVFP4Tensor", "quantize"]
