"""The Triton kernels that each stand for several plain operations, against the reference."""

from dataclasses import fields, replace

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.triton_pair import BF16, DTYPES, F32, Pair
from unmask.kernels.interface import BranchNorms, RoutedRows
from unmask.kernels.routing import BlockRouting, GroupedRouting, SoftmaxRouting


def vector(size):
    return torch.rand(size, generator=torch.Generator().manual_seed(size))


# The number of experts, and how they are chosen.
ROUTINGS = {
    "gemma": (128, SoftmaxRouting(8, logit_scale=0.3, expert_scales=vector(128))),
    "qwen": (6, SoftmaxRouting(3)),
    "qwen, over all": (21, SoftmaxRouting(2, renormalize=False)),
    "every expert": (4, SoftmaxRouting(4)),
    "llada2": (256, GroupedRouting(8, vector(256) - 2, 8, 4, 2.5)),
    "uneven groups": (15, GroupedRouting(4, vector(15), 3, 2)),
    "one expert": (4, GroupedRouting(1, vector(4), 2, 1, 2.0)),
    # Two requests, of which the first ends inside a block, and then padding.
    "llada2.2": (
        21,
        BlockRouting(3, vector(21) / 8, 6, 5, 2.5, torch.tensor([*range(6, 16), *range(6), 0, 0, 0]).int()),
    ),
    "blocks, at any positions": (16, BlockRouting(1, vector(16), 4, 2, 1.0, (vector(19) * 99).int())),
}


def on_device(routing, device):
    values = {field.name: getattr(routing, field.name) for field in fields(routing)}
    return replace(routing, **{name: value.to(device) for name, value in values.items() if torch.is_tensor(value)})


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "format"), [(F32, None), (BF16, None), (F32, "nvfp4")])
@pytest.mark.parametrize("name", ROUTINGS)
def test_select_experts(device, name, dtype, format):
    pair, (count, routing) = Pair(device, dtype), ROUTINGS[name]
    x, (ours, theirs) = pair.random(19, 144), pair.weights((count, 144), format)
    ids, weights = pair.triton.select_experts(pair.activations(x), ours, on_device(routing, device))
    expected_ids, expected_weights = pair.reference.select_experts(x, theirs, routing)
    assert ids.dtype == torch.int64 and torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected_weights, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["qwen", "qwen, over all", "uneven groups"])
def test_ties_and_rows_that_are_not_finite_still_get_distinct_experts(device, name):
    pair, (count, routing) = Pair(device), ROUTINGS[name]
    x, (router, _) = pair.random(4, 32), pair.weights((count, 32))
    x[0], x[1, 3], x[2, 5] = 0, torch.nan, -torch.inf
    ids, weights = pair.triton.select_experts(pair.activations(x), router, on_device(routing, device))
    assert all(len(set(row) & set(range(count))) == routing.top_k for row in ids.tolist())
    assert weights[1].isnan().all() and weights[[0, 3]].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("features", "outputs"), [(72, 1), (2816, 3)])
def test_sandwich_norm(device, dtype, features, outputs):
    pair = Pair(device, dtype)
    x, residual, norms = pair.random(11, features, scale=9), pair.random(11, features), pair.random(4, features)
    ours, own = pair.activations(residual), pair.vector(norms)
    actual = pair.triton.sandwich_norm(pair.activations(x), ours, own[3], tuple(own[:outputs]), 0.1)
    expected = pair.reference.sandwich_norm(x, residual, norms[3], tuple(norms[:outputs]), 0.1)
    for both in zip((ours, *actual), (residual, *expected), strict=True):
        pair.check(*both)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("summed", [False, True], ids=["experts still to run", "after an all-reduce"])
def test_merge_branches(device, dtype, summed):
    pair = Pair(device, dtype)
    (x, dense, residual), norms, scales = pair.random(3, 11, 80), pair.random(4, 80), pair.random(12)[1:]
    gate_up, down = pair.weights((4, 64, 80), "nvfp4"), pair.weights((4, 80, 32), "nvfp4")
    weights, ids = pair.random(11, 4).topk(3)
    theirs = RoutedRows(x, gate_up[1], down[1], ids, weights, "silu")
    ours = RoutedRows(pair.activations(x), gate_up[0], down[0], ids.to(device), weights.to(device), "silu")
    if summed:
        theirs, ours = x, pair.activations(x)
    stream, own = pair.activations(residual), BranchNorms(*pair.vector(norms), 0.1)
    actual = pair.triton.merge_branches(pair.activations(dense), ours, stream, own, pair.vector(scales))
    pair.check(actual, pair.reference.merge_branches(dense, theirs, residual, BranchNorms(*norms, 0.1), scales))
    pair.check(stream, residual)


def test_an_unquantized_gate_that_fills_one_wave(device):
    pair = Pair(device, BF16)
    x, (ours, theirs) = pair.random(70, 64), pair.weights((4224, 64))
    actual = pair.triton.gated_linear(pair.activations(x), ours, "gelu_tanh")
    pair.check(actual, pair.reference.gated_linear(x, theirs, "gelu_tanh"))
