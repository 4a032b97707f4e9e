"""The tuned CPU backend: a small C library and its binding."""

from unmask.kernels.cpu.backend import CpuKernels
from unmask.kernels.cpu.library import unavailable

__all__ = ["CpuKernels", "unavailable"]
