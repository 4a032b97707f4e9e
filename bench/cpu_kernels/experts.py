"""One canvas through a DiffusionGemma-26B NVFP4 expert layer: `python -m bench.cpu_kernels.experts`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cpu_kernels.nvfp4_matmul import lookup_then_multiply
from bench.timing import best_seconds, hardware
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.formats.nvfp4 import NVFP4Tensor, quantize
from unmask.kernels.interface import Kernels, Weight

HIDDEN, EXPERTS, INNER, PER_ROW, ROWS = 2816, 128, 704, 8, 256


def dummy_stack(kernels: Kernels, outputs: int, inputs: int) -> tuple[Weight, list[NVFP4Tensor]]:
    """Each expert is one random matrix with its rows shuffled, in memory of its own."""
    matrix = quantize(torch.randn(outputs, inputs) / inputs**0.5)
    matrices = [matrix[torch.randperm(outputs)] for _ in range(EXPERTS)]
    weight = kernels.new_weight((EXPERTS, outputs, inputs), "nvfp4")
    for expert, rows in enumerate(matrices):
        weight.write(0, rows, expert)
    return weight, matrices


def main() -> None:
    kernels = CpuKernels(torch.device("cpu"), torch.float32)
    gate_up, gate_ups = dummy_stack(kernels, 2 * INNER, HIDDEN)
    down, downs = dummy_stack(kernels, HIDDEN, INNER)
    x = torch.randn(ROWS, HIDDEN)
    topk_weights, topk_ids = torch.randn(ROWS, EXPERTS).softmax(dim=-1).topk(PER_ROW)

    def ours() -> Tensor:
        return kernels.experts(x, gate_up, down, topk_ids, topk_weights, "gelu_tanh")

    def baseline() -> Tensor:
        out = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            rows, choice = torch.where(topk_ids == expert)
            gate, up = lookup_then_multiply(x[rows], gate_ups[expert]).chunk(2, dim=-1)
            result = lookup_then_multiply(F.gelu(gate, approximate="tanh") * up, downs[expert])
            out.index_add_(0, rows, result * topk_weights[rows, choice, None])
        return out

    torch.testing.assert_close(ours(), baseline(), atol=1e-5, rtol=0)
    fast, slow = best_seconds(ours, baseline, rounds=2, seconds=0.5)
    print(f"{hardware()}\n{ROWS} rows, {PER_ROW} of {EXPERTS} experts of {INNER}, hidden {HIDDEN}\n")
    print(f"unmask                {fast * 1e3:6.0f} ms, {6e-9 * ROWS * PER_ROW * INNER * HIDDEN / fast:.0f} GFLOP/s")
    print(f"lookup-then-multiply  {slow * 1e3:6.0f} ms, {slow / fast:.1f}x as long")


if __name__ == "__main__":
    main()
