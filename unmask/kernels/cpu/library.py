"""Finds the build of the C library that suits this CPU, and declares what csrc/api.h exports."""

import ctypes
from ctypes import c_bool, c_float, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

ABI = 6
MAX_HEAD_DIM = 512
MAX_ARGUMENTS = 18  # of a replayed call
REPLAYED = ("embed", "linear", "gated_linear", "rms_norm", "store_kv", "attend", "widen_rows", "narrow")
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "sigmoid": 3}
FOLDER = Path(__file__).parent

Build = Literal["portable", "neon_dot", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16"]  # slowest first


class Format(IntEnum):
    FLOAT32, BFLOAT16, FLOAT16, NVFP4, INT8, FP8, FP8_BLOCK, BFLOAT16_DOT, INT8_DOT, NVFP4_DOT = range(10)


FLOATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}

# Result, then arguments: p is a pointer, i an integer, f a float, b a bool and v nothing.
_TYPES = {"p": c_void_p, "i": c_int64, "f": c_float, "b": c_bool, "v": None}
SIGNATURES = {
    "panel_width": "i",
    "runnable_builds": "i",
    "replay": "b pi",
    "write_floats": "v piiipi",
    "write_nvfp4": "v piiipppi",
    "write_bytes": "v piiippi",
    "embed": "b ppipi",
    "packed_row_bytes": "i p",
    "linear": "v ppipppi",
    "gated_linear": "v ppiippi",
    "mix_rows": "v ppipi",
    "experts": "b pppippiippppi",
    "widen_rows": "v piiipi",
    "narrow": "v pipi",
    "activate": "v piipi",
    "rms_norm": "v pppiifpi",
    "store_kv": "b pppipipiipiippifpi",
    "attend": "b pppifipi",
    "penalize": "b piipippi",
    "cap_logits": "v piifi",
    "score_tokens": "b piipifpi",
    "vocabulary_scratch": "i i",
    "logit_floor": "v piipfppppi",
    "reduce_vocab": "v piipfppiippi",
}
_REBUILD = "reinstall unmask where there is a C compiler, or run `python setup.py build_ext --inplace` in its source"


def _open(path: Path) -> ctypes.CDLL:
    if not path.exists():
        raise OSError(f"the CPU kernels are not built: {_REBUILD}")
    library = ctypes.CDLL(str(path))  # torch is loaded by now, so both use its OpenMP runtime
    if library.abi() != ABI:
        raise OSError(f"the CPU kernels were built for another version of unmask: {_REBUILD}")
    for name, signature in SIGNATURES.items():
        library_function = getattr(library, name)
        library_function.restype, *arguments = (_TYPES[letter] for letter in signature.replace(" ", ""))
        library_function.argtypes = arguments
    return library


@cache
def load(build: Build) -> ctypes.CDLL:
    """Opens a build of the C library. Raises OSError if it is missing, out of date or not for this CPU."""
    if build != "portable" and build not in _runnable():
        raise OSError(f"this CPU lacks the instructions of the {build} build")
    return _open(FOLDER / f"lib{build}.so")


def _runnable() -> list[Build]:
    return [build for bit, build in enumerate(get_args(Build)) if load("portable").runnable_builds() >> bit & 1]


def builds() -> tuple[Build, ...]:
    """The builds that exist and that this CPU can run, with the fastest last."""
    return tuple(build for build in _runnable() if (FOLDER / f"lib{build}.so").exists())


def unavailable() -> str | None:
    """Why the CPU backend cannot be used, or None if it can."""
    try:
        load(builds()[-1])
    except OSError as error:
        return str(error)
    return None


def address(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int | None:
    """Checks a tensor's type and shape, and returns the address of its data. The caller must keep it alive."""
    if tensor is None:
        return None
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous() or not tensor.is_cpu:
        raise mismatch(tensor, f"contiguous {dtype} {list(shape)}")
    return tensor.data_ptr()


def mismatch(tensor: Tensor, expected: str) -> ValueError:
    found = f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
    return ValueError(f"the CPU kernels expected {expected} on the CPU, and got {found}")
