"""The repetition penalty gives the same bits on every backend."""

import pytest
import torch

from tests.kernels.cpu_support import BEST, REFERENCE, every_build, ints, normal
from unmask.kernels.select import select_kernels

SLOTS, FACTORS = [2, 2, 2, -1, 0, 2, 1, -1], [1.3, 1.3, 0.7, 9.0, 1.1, 2.5, 1.0, 0.0]


def check(kernels, vocabulary):
    logits, counts = 5 * normal(len(SLOTS), vocabulary), (normal(3, vocabulary, seed=1) - 0.5).clamp(min=0).int()
    logits[:, :2], counts[:, :2], counts[2, -1] = torch.tensor([-torch.inf, 0]), 1, 7
    expected = logits.clone()
    for row, slot, factor in zip(expected, SLOTS, FACTORS, strict=True):
        if slot >= 0:
            values = row[counts[slot] > 0]
            row[counts[slot] > 0] = torch.where(values < 0, values * factor, values / factor)
    arguments = [t.to(kernels.device) for t in (logits, counts, ints(SLOTS), torch.tensor(FACTORS))]
    kernels.penalize(*arguments)
    assert torch.equal(arguments[0].cpu(), expected)


@every_build
@pytest.mark.parametrize("vocabulary", [5, 4173])
def test_the_cpu_kernel(kernels, vocabulary):
    check(kernels, vocabulary)


def test_the_reference_and_the_triton_kernel(device):
    check(REFERENCE, 4173)
    check(select_kernels(device.type, "float32", "triton"), 40_001)


def test_the_cpu_kernel_refuses_a_slot_that_is_not_there():
    with pytest.raises(IndexError, match="slot"):
        BEST.penalize(normal(1, 8), ints([[1] * 8]), ints([1]), torch.ones(1))
