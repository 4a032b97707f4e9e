"""The CPU NVFP4 matmul beside a lookup and unquantized weights: `python -m bench.cpu_kernels.nvfp4_matmul`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing import best_seconds, hardware
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.formats.nvfp4 import GROUP, MAGNITUDES, NVFP4Tensor, quantize

SHAPE = (2816, 1408)
ROWS = (1, 4, 16, 64, 256)
VALUES = torch.tensor([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
TABLE = torch.cartesian_prod(VALUES, VALUES).flip(1)  # [256, 2]: a byte's low and high nibble


def lookup_then_multiply(x: Tensor, weight: NVFP4Tensor) -> Tensor:
    """How NVFP4 checkpoints are commonly run without a kernel."""
    scales = weight.group_scales.view(torch.float8_e4m3fn).float() * weight.row_scales[:, None]
    dense = TABLE[weight.codes.long()].view(*scales.shape, GROUP) * scales[..., None]
    return F.linear(x, dense.view(weight.shape))


def main() -> None:
    kernels = CpuKernels(torch.device("cpu"), torch.float32)
    packed = quantize(torch.randn(SHAPE) / SHAPE[1] ** 0.5)
    dense = packed.dequantize()
    weights = [kernels.new_weight(SHAPE, storage) for storage in ("nvfp4", torch.bfloat16, torch.float32)]
    for weight, rows in zip(weights, (packed, dense, dense), strict=True):
        weight.write(0, rows)

    print(f"{hardware()}\n{SHAPE[0]} x {SHAPE[1]}, in ms\n")
    print("| rows | NVFP4 | bfloat16 | float32 | F.linear | lookup-then-multiply | lookup / NVFP4 | NVFP4 GFLOP/s |")
    print("|---" * 8 + "|")
    for count in ROWS:
        x = torch.randn(count, SHAPE[1])
        torch.testing.assert_close(kernels.linear(x, weights[0]), lookup_then_multiply(x, packed), atol=1e-4, rtol=0)
        ours = [partial(kernels.linear, x, weight) for weight in weights]
        times = best_seconds(*ours, partial(F.linear, x, dense), partial(lookup_then_multiply, x, packed))
        cells = " | ".join(f"{seconds * 1e3:.2f}" for seconds in times)
        print(f"| {count} | {cells} | {times[-1] / times[0]:.1f}x | {2e-9 * count * dense.numel() / times[0]:.0f} |")


if __name__ == "__main__":
    main()
