"""Dense products that PyTorch's own kernels do faster than ours: those of many rows, and of unquantized weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.kernels.formats.fp8 import FP8Tensor
from unmask.kernels.interface import Matrix, Weight
from unmask.kernels.reference import plain
from unmask.kernels.triton.launch import Launcher
from unmask.kernels.triton.native import NativeWeight
from unmask.kernels.triton.packed import PackedWeight, unpack
from unmask.kernels.triton.quantize import quantize


def can_multiply(weight: Weight) -> bool:
    """Of the products with quantized inputs, PyTorch has only FP8 with a scale for each row, giving bfloat16."""
    if not isinstance(weight, NativeWeight):
        return True
    return weight.format == "fp8" and weight.dtype == torch.bfloat16 and not any(size % 16 for size in weight.shape)


def linear(launch: Launcher, x: Matrix, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. A packed weight is first decoded whole, into memory that is freed again."""
    if isinstance(weight, NativeWeight):
        x = quantize(launch, x, weight) if isinstance(x, Tensor) else x
        assert isinstance(x, FP8Tensor) and weight.row_scales is not None
        operands = x.codes.view(torch.float8_e4m3fn), weight.codes[0].T, x.row_scales[:, None], weight.row_scales
        return torch._scaled_mm(*operands, bias=bias, out_dtype=weight.dtype, use_fast_accum=True)
    matrix = unpack(launch, weight) if isinstance(weight, PackedWeight) else plain(weight)
    assert isinstance(x, Tensor) and isinstance(matrix, Tensor)
    return F.linear(x, matrix, bias)
