"""The tuned CPU backend: a small C library and its binding."""

from unmask.kernels.cpu.backend import BFloat16Kernels, CpuKernels
from unmask.kernels.cpu.library import unavailable

BY_DTYPE = {kernels.computes_in: kernels for kernels in (CpuKernels, BFloat16Kernels)}

__all__ = ["BY_DTYPE", "BFloat16Kernels", "CpuKernels", "unavailable"]
