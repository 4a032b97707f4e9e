"""The CPU backend in bfloat16: each operation gives the float32 reference's result, rounded once."""

import pytest
import torch

from tests.kernels.cpu_support import CPU, REFERENCE, assert_rows_are_independent, ints, normal, routing, weight_pair
from unmask.kernels.cpu import BFloat16Kernels
from unmask.kernels.cpu.library import builds
from unmask.kernels.interface import AttentionBatch, HeadTransform
from unmask.kernels.select import select_kernels


@pytest.fixture(params=builds())
def kernels(request):
    return BFloat16Kernels(CPU, torch.bfloat16, request.param)


def assert_rounded(actual, expected):
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float(), expected, rtol=2**-8, atol=1e-5)


def test_bfloat16_on_a_cpu_chooses_these_kernels():
    assert isinstance(select_kernels("cpu", "bfloat16"), BFloat16Kernels)


@pytest.mark.parametrize("storage", [torch.bfloat16, "int8"])
@pytest.mark.parametrize("inputs", [64, 301])
def test_bfloat16_products(kernels, storage, inputs):
    (ours, theirs), x, bias = weight_pair(kernels, (70, inputs), storage), normal(75, inputs).bfloat16(), normal(70)
    assert_rounded(
        kernels.linear(x, ours, bias.bfloat16()), REFERENCE.linear(x.float(), theirs, bias.bfloat16().float())
    )
    assert_rounded(kernels.gated_linear(x, ours, "silu"), REFERENCE.gated_linear(x.float(), theirs, "silu"))
    kernels.logits(x, ours, out := torch.empty(75, 70))
    torch.testing.assert_close(out, REFERENCE.linear(x.float(), theirs))
    assert_rows_are_independent(lambda rows: kernels.linear(x[rows], ours), len(x))


def test_bfloat16_tables_and_experts(kernels):
    (ours, theirs), ids = weight_pair(kernels, (45, 37), torch.bfloat16), ints(range(45))
    assert torch.equal(kernels.embed(ids, ours).float(), REFERENCE.embed(ids, theirs))
    probabilities = normal(9, 45).softmax(dim=-1)
    assert_rounded(kernels.mix_rows(probabilities, ours), REFERENCE.mix_rows(probabilities, theirs))
    stacks = zip(*(weight_pair(kernels, shape, torch.bfloat16) for shape in [(3, 42, 37), (3, 37, 21)]), strict=True)
    x, routes = normal(20, 37).bfloat16(), routing(20, 3, 2)
    actual = kernels.experts(x, *next(stacks), *routes, "silu")
    torch.testing.assert_close(
        actual.float(), REFERENCE.experts(x.float(), *next(stacks), *routes, "silu"), rtol=0, atol=0.01
    )


def test_bfloat16_norms_update_the_residual(kernels):
    x, residual, weight = normal(5, 37).bfloat16(), normal(5, 37, seed=1).bfloat16(), normal(37).bfloat16()
    total = x.float() + residual
    assert_rounded(kernels.add_rms_norm(x, residual, weight, 1e-6), REFERENCE.rms_norm(total, weight.float(), 1e-6))
    assert torch.equal(residual, total.bfloat16())
    assert_rounded(kernels.rms_norm(x.T, None, 1e-6), REFERENCE.rms_norm(x.float().T, None, 1e-6))


@pytest.mark.parametrize("page_size", [5, 16])
def test_bfloat16_attention(kernels, page_size):
    rows, qkv = ints(range(40)), normal(40, 8, 24).bfloat16()
    batch = AttentionBatch(rows, rows, rows + 1, rows, ints([0, 40]), ints([0]), ints(range(8)))
    results = []
    for each, heads in [(kernels, qkv), (REFERENCE, qkv.float())]:
        cache = each.new_kv_cache(8, page_size, 2, 24)
        q = each.store_kv(*heads.split([4, 2, 2], dim=1), HeadTransform(), cache, batch)
        results.append(each.attend(q, cache, batch, 0.2))
        assert cache.keys.dtype == heads.dtype
    assert_rounded(*results)
