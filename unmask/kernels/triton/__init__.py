"""The Triton backend: the GPU path."""

from unmask.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
