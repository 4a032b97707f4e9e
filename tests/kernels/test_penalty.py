"""The repetition penalty gives the same bits on every backend."""

import torch

from unmask.kernels.select import select_kernels

SLOTS, FACTORS = [2, 2, 2, -1, 0, 2, 1, -1], [1.3, 1.3, 0.7, 9.0, 1.1, 2.5, 1.0, 0.0]


def check(kernels, vocabulary):
    normal = torch.randn(len(SLOTS) + 3, vocabulary, generator=torch.Generator().manual_seed(0))
    logits, counts = 5 * normal[3:], (normal[:3] - 0.5).clamp(min=0).int()
    logits[:, :2], counts[:, :2], counts[2, -1] = torch.tensor([-torch.inf, 0]), 1, 7
    expected = logits.clone()
    for row, slot, factor in zip(expected, SLOTS, FACTORS, strict=True):
        if slot >= 0:
            values = row[counts[slot] > 0]
            row[counts[slot] > 0] = torch.where(values < 0, values * factor, values / factor)
    arguments = [t.to(kernels.device) for t in (logits, counts, torch.tensor(SLOTS).int(), torch.tensor(FACTORS))]
    kernels.penalize(*arguments)
    assert torch.equal(arguments[0].cpu(), expected)


def test_the_reference_and_the_triton_kernel(device):
    check(select_kernels("cpu", "float32", "reference"), 4173)
    check(select_kernels(device.type, "float32", "triton"), 40_001)
