"""The CPU backend's activations and norms."""

import pytest
import torch

from tests.kernels.cpu_support import (
    ACTIVATIONS,
    REFERENCE,
    assert_close,
    assert_rows_are_independent,
    every_build,
    normal,
)

pytestmark = every_build


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_float64_over_the_whole_range(kernels, activation):
    x = torch.cat([torch.linspace(-100, 100, 20001), torch.tensor([-1e30, 1e30, 1e-30, torch.nan])])
    assert_close(kernels.activate(x, activation), REFERENCE.activate(x.double(), activation).float(), 4e-7)
    assert kernels.activate(x.bfloat16(), activation).dtype == torch.bfloat16


@pytest.mark.parametrize("shape", [(0, 8), (3, 1), (5, 23), (40, 576), (4, 3, 20)])
@pytest.mark.parametrize("weighted", [False, True])
def test_norms_match_the_reference(kernels, shape, weighted):
    x, residual, weight = normal(*shape), normal(*shape, seed=1), normal(shape[-1]) if weighted else None
    assert_close(kernels.rms_norm(x, weight, 0.1), REFERENCE.rms_norm(x, weight, 0.1))
    total = x + residual
    assert_close(kernels.add_rms_norm(x, residual, weight, 0.1), REFERENCE.rms_norm(total, weight, 0.1))
    assert torch.equal(residual, total)


def test_activations_and_norms_do_not_depend_on_the_batch(kernels):
    x, weight = normal(50, 357), normal(357)
    assert_rows_are_independent(lambda rows: kernels.rms_norm(x[rows], weight, 1e-6), len(x))
    for activation in ACTIVATIONS:
        assert_rows_are_independent(lambda rows, activation=activation: kernels.activate(x[rows], activation), len(x))
