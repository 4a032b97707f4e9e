"""What the CPU backend's tests share. Without the built library they fail on import; they never skip."""

from contextlib import contextmanager

import pytest
import torch

from unmask.kernels.cpu import CpuKernels
from unmask.kernels.cpu.library import builds
from unmask.kernels.formats import format_named
from unmask.kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
REFERENCE = ReferenceKernels(CPU, torch.float32)
BEST = CpuKernels(CPU, torch.float32)
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
QUANTIZED = ["nvfp4", "int8", "fp8", "fp8_block"]
STORAGES = [*FLOATS, *QUANTIZED]
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "sigmoid"]

every_build = pytest.mark.parametrize(
    "kernels",
    [CpuKernels(CPU, torch.float32, build) for build in builds()],
    ids=lambda kernels: kernels.build,
)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def routing(rows, experts, k):
    topk_weights, topk_ids = normal(rows, experts, seed=5).softmax(dim=-1).topk(k)
    return topk_ids, topk_weights


def stored_as(storage, matrix):
    if storage in FLOATS:
        return matrix.to(storage)
    return format_named(storage).of(matrix.float())


def weight_pair(kernels, shape, storage):
    """The same random weight in `kernels` and in the reference."""
    pair = kernels.new_weight(shape, storage), REFERENCE.new_weight(shape, storage)
    for expert, matrix in enumerate(normal(*shape, seed=sum(shape)).view(-1, *shape[-2:]) / shape[-1] ** 0.5):
        rows = stored_as(storage, matrix)
        for weight in pair:
            weight.write(0, rows, expert)
    return pair


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_rows_are_independent(run, rows):
    """`run(slice)` gives those rows' results. They are the same bits in calls of any size, on any number of threads."""
    with threads(1):
        whole = run(slice(0, rows))
        for count in (*range(1, 15), rows - 2):
            assert torch.equal(run(slice(2, 2 + count)), whole[2 : 2 + count]), count
    with threads(3):
        assert torch.equal(run(slice(0, rows)), whole)
