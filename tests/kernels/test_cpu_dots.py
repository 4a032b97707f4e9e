"""The CPU backend's products with quantized activations."""

import pytest
import torch

from tests.kernels.cpu_support import (
    CPU,
    QUANTIZED,
    REFERENCE,
    assert_close,
    assert_rows_are_independent,
    normal,
    routing,
    weight_pair,
)
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.cpu.library import builds
from unmask.kernels.formats.int8 import Int8Tensor
from unmask.kernels.formats.nvfp4 import NVFP4Tensor


@pytest.fixture(params=builds())
def kernels(request):
    return CpuKernels(CPU, torch.float32, request.param).configure(quantize_activations=True)


def worst_error(actual, expected):
    """Of any row, relative to its norm."""
    return ((actual - expected).double().norm(dim=1) / expected.double().norm(dim=1)).max()


def holding(kernels, storage, matrix):
    weight = kernels.new_weight(matrix.shape, storage)
    weight.write(0, matrix)
    return weight


@pytest.mark.parametrize("storage", QUANTIZED)
def test_products_are_within_the_rounding_of_8_bits(kernels, storage):
    for outputs, inputs in [(74, 48), (96, 1104), (122, 16 if storage == "nvfp4" else 263)]:
        ours, theirs = weight_pair(kernels, (outputs, inputs), storage)
        for rows in (1, 5, 70):
            x, bias, out = normal(rows, inputs), normal(outputs) / 10, torch.empty(rows, outputs)
            assert 1e-3 < worst_error(kernels.linear(x, ours, bias), REFERENCE.linear(x, theirs, bias)) < 0.02
            assert worst_error(kernels.gated_linear(x, ours, "silu"), REFERENCE.gated_linear(x, theirs, "silu")) < 0.05
            kernels.logits(x, ours, out)
            assert torch.equal(out, kernels.linear(x, ours))
        assert kernels.linear(x[:0], ours).shape == (0, outputs)


@pytest.mark.parametrize("storage", ["int8", "nvfp4"])
def test_a_product_is_exactly_that_of_the_rounded_activations(kernels, storage):
    x = normal(9, 592) * normal(592, seed=1).exp()
    identity = holding(kernels, "int8", Int8Tensor(torch.eye(592, dtype=torch.int8), torch.ones(592)))
    if storage == "nvfp4":
        codes, ones = 2 * torch.eye(592, dtype=torch.uint8), torch.full((592, 37), 0x38, dtype=torch.uint8)
        identity = holding(kernels, storage, NVFP4Tensor(codes[:, ::2] | codes[:, 1::2] << 4, ones, torch.ones(592)))
    ours, _ = weight_pair(kernels, (40, 592), storage)
    held = kernels.linear(torch.eye(592), ours) / kernels.linear(torch.eye(592), identity).diag()[:, None]
    assert worst_error(kernels.linear(x, ours), kernels.linear(x, identity) @ held) < 1e-4


def test_nvfp4_weights_are_within_the_rounding_of_int8(kernels):
    """Each output meets every code under scales of either sign. Together they have every scale that is a number."""
    scales = (torch.arange(127)[:, None] - torch.arange(33) % 11 * 3).clamp(min=0) + torch.arange(33) % 2 * 128
    codes = (torch.arange(264)[None] * 0x22 + 0x10).repeat(127, 1) % 256
    matrix = NVFP4Tensor(codes.to(torch.uint8), scales.to(torch.uint8), torch.full((127,), 0.5))
    expected, ones = matrix.dequantize(), torch.eye(528) * 127  # Rounding leaves these nearly as they are.
    held = kernels.linear(ones, holding(kernels, "nvfp4", matrix)).T / 127
    steps = expected.abs().amax(1, keepdim=True) / 120
    assert ((held - expected).abs() <= 0.75 * steps).all()


def test_no_sum_overflows_at_the_extremes(kernels):
    patterns = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, 0, 0, 0], [1, 1, 0, 0]]).repeat(1, 1024)
    signs = torch.cat([patterns, -patterns])
    codes = (signs * 128).clamp(max=127).to(torch.int8)
    nibbles = (signs.abs() * 7 + (signs < 0) * 8).to(torch.uint8)
    largest = torch.full((10, 256), 0x7E, dtype=torch.uint8)
    for storage, matrix in [
        ("int8", Int8Tensor(codes, torch.ones(10))),
        ("nvfp4", NVFP4Tensor(nibbles[:, ::2] | nibbles[:, 1::2] << 4, largest, torch.ones(10))),
    ]:
        for size in (1e-25, 1.0, 1e25):
            x = signs * size
            assert worst_error(kernels.linear(x, holding(kernels, storage, matrix)), x @ matrix.dequantize().T) < 0.04


@pytest.mark.parametrize("storage", ["int8", "nvfp4"])
def test_an_outlier_costs_only_its_own_group_its_precision(kernels, storage):
    (ours, theirs), x = weight_pair(kernels, (64, 512), storage), normal(4, 512)
    x[:, :32], outlier = 0, torch.zeros(4, 512)
    outlier[:, 5] = 100
    rest = kernels.linear(x + outlier, ours) - kernels.linear(outlier, ours)
    assert worst_error(rest, REFERENCE.linear(x, theirs)) < 0.02


@pytest.mark.parametrize("storage", ["int8", "nvfp4"])
def test_a_row_does_not_depend_on_the_batch_and_keeps_its_nan(kernels, storage):
    x, (weight, _) = normal(203, 560) * normal(203, 1).exp(), weight_pair(kernels, (70, 560), storage)
    assert_rows_are_independent(lambda rows: kernels.linear(x[rows], weight), len(x))
    assert_rows_are_independent(lambda rows: kernels.gated_linear(x[rows], weight, "silu"), len(x))
    expected = kernels.linear(x, weight)
    x[1, 559], x[2, 0], x[3], expected[1:3], expected[3] = torch.nan, -torch.inf, 0, torch.nan, 0
    assert_close(kernels.linear(x, weight), expected, 0)


@pytest.mark.parametrize("storages", [("int8", "int8"), ("nvfp4", "fp8_block"), (torch.bfloat16, "nvfp4")], ids=str)
def test_experts_round_each_row_alone(kernels, storages):
    gate_up, down = weight_pair(kernels, (3, 288, 80), storages[0]), weight_pair(kernels, (3, 80, 144), storages[1])
    x, (topk_ids, topk_weights) = normal(110, 80), routing(110, 3, 2)

    def run(rows):
        return kernels.experts(x[rows], gate_up[0], down[0], topk_ids[rows], topk_weights[rows], "gelu")

    assert (
        worst_error(run(slice(None)), REFERENCE.experts(x, gate_up[1], down[1], topk_ids, topk_weights, "gelu")) < 0.04
    )
    assert_rows_are_independent(run, len(x))


def test_unquantized_weights_do_not_round(kernels):
    (ours, theirs), x = weight_pair(kernels, (40, 100), torch.bfloat16), normal(3, 100)
    assert_close(kernels.linear(x, ours), REFERENCE.linear(x, theirs))
