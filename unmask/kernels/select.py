"""Chooses the device, the compute type and the backend."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from unmask.errors import ParameterError
from unmask.kernels import cpu
from unmask.kernels.interface import Kernels
from unmask.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ROOT = Path("/")
# A container has these only if it was given a GPU. The second is how Windows lends one to Linux.
NVIDIA_FILES = "dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*"


def select_kernels(device: str = "auto", dtype: str = "auto", backend: str = "auto") -> Kernels:
    """Makes the backend. "auto" takes the fastest that can run, and warns if that is the slow reference."""
    where = _device("cpu" if (device, backend) == ("auto", "cpu") else device)
    precision = DTYPES.get(dtype, torch.bfloat16 if where.type == "cuda" else torch.float32)
    name = backend if backend != "auto" else "cpu" if where.type == "cpu" else "triton"
    if obstacle := _obstacle(name, where, precision):
        if backend != "auto":
            raise ParameterError("backend", f"backend {name!r} cannot run: {obstacle}")
        logger.warning("Using the slow reference backend, since backend %r cannot run: %s", name, obstacle)
        name = "reference"
    if name == "triton":
        from unmask.kernels.triton import TritonKernels  # triton exists on Linux only, and is slow to import

        return TritonKernels(where, precision)
    return (cpu.BY_DTYPE[precision] if name == "cpu" else ReferenceKernels)(where, precision)


def _device(name: str) -> torch.device:
    if (name == "auto" or name.startswith("cuda")) and (reason := _why_gpu_is_unusable()):
        message = f"this machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use: {reason}"
        raise ParameterError("device", f"{message}. To run on the CPU, set device='cpu' (--device cpu)")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name in ("cpu", "meta"):
        return torch.device(name)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ParameterError("device", f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ParameterError("device", f"device {name!r} is not there: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _why_gpu_is_unusable() -> str | None:
    """Why PyTorch cannot use this machine's GPU. None if it can, if there is none, or if the user hid it."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    if not any(any(ROOT.glob(pattern)) for pattern in NVIDIA_FILES):
        return None
    if torch.version.cuda is None:
        return "this build of it has no CUDA. Install a CUDA build"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # its first line tells an old driver from other causes
        return f"{str(error).splitlines()[0].rstrip('.')}. This build needs a driver for CUDA {torch.version.cuda}"
    return None


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the backend cannot run with this device and type, or None if it can."""
    if backend == "cpu":
        if device.type != "cpu" or dtype not in cpu.BY_DTYPE:
            return "it needs device='cpu' and computes in float32 or bfloat16"
        return cpu.unavailable()
    if backend == "triton":
        if find_spec("triton") is None:
            return "triton is not installed"
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            return "it needs a GPU, or TRITON_INTERPRET=1 to run slowly on the CPU"
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
            return "it needs an NVIDIA GPU of compute capability 8.0 or newer"
    return None
