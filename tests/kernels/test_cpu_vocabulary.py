"""The CPU backend's top-k, top-p and vocabulary reduction, against the reference in float64."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cpu_support import REFERENCE, assert_close, assert_rows_are_independent, every_build, normal
from unmask.kernels.interface import SamplingMetadata, Stat

pytestmark = every_build

ROWS = 60
VOCABULARIES = [2, 7, 256, 1003, 5001]


def cycle(*values):
    return torch.tensor(values, dtype=torch.float32).repeat(ROWS // len(values))


def mixed_draws(**fields):
    uniform = torch.rand(ROWS, generator=torch.Generator().manual_seed(1))
    return SamplingMetadata(cycle(1, 0.3, 1.7), uniform * cycle(1, 1, 1, -1), **fields)


def rough_logits(vocabulary):
    logits = 4 * normal(ROWS, vocabulary, seed=vocabulary)
    logits[::5] = logits[::5].round()  # ties
    logits[::7, 2::3] = -torch.inf
    logits[1::4] -= 30
    return logits


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("soft_cap", [0.0, 30.0])
@pytest.mark.parametrize("floored", [False, True])
@pytest.mark.parametrize("banned", [-1, 1])
def test_the_reduction_matches_the_reference(kernels, vocabulary, soft_cap, floored, banned):
    logits = rough_logits(vocabulary)
    logits[::6, 1] = logits[::6].amax(dim=-1) + 2
    floor = logits.amax(dim=-1) - cycle(3, 0, torch.inf, 8, -1) if floored else None
    sampling, wide = mixed_draws(floor=floor, banned=banned, soft_cap=soft_cap), logits.double()
    expected = REFERENCE.reduce_vocab(wide, sampling, keep_probabilities=True).float()
    assert_close(kernels.reduce_vocab(logits.clone(), sampling), expected, 3e-5)
    assert torch.equal(kernels.reduce_vocab(logits, sampling, keep_probabilities=True)[:, :2], expected[:, :2])
    assert_close(logits, wide.float(), 3e-5)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_a_draw_at_either_end_lands_on_a_token_that_may_be_picked(kernels, uniform):
    logits = torch.full((ROWS, 900), -torch.inf)
    logits[:, 300:600] = normal(ROWS, 300)
    sampling = SamplingMetadata(cycle(1), cycle(uniform), banned=599 if uniform else 300)
    assert (kernels.reduce_vocab(logits, sampling)[:, Stat.TOKEN] == (598 if uniform else 301)).all()


def test_extreme_temperatures_and_a_banned_token_that_holds_all_the_mass(kernels):
    logits = normal(ROWS, 300)
    logits[::2, 5] = 2000
    sampling = SamplingMetadata(cycle(1e-30, 1e-6, 1e6, 1, 1), cycle(0.43), banned=5)
    assert_close(
        kernels.reduce_vocab(logits.clone(), sampling), REFERENCE.reduce_vocab(logits.double(), sampling).float()
    )


def test_a_broken_row_gets_valid_ids_and_nan_and_harms_no_other(kernels):
    logits, sampling = normal(ROWS, 77), mixed_draws(banned=3)
    clean = kernels.reduce_vocab(logits.clone(), sampling)
    logits[0, 76], logits[1, 3], logits[2, 9], logits[3, 3] = torch.nan, torch.nan, torch.inf, torch.inf
    logits[4:6], logits[5, 3], logits[6] = -torch.inf, 0, torch.nan
    floor = kernels.logit_floor(logits, sampling, cycle(5, 0), cycle(0.5, 0.5, 1))
    floor[7:] = -torch.inf
    stats = kernels.reduce_vocab(logits, replace(sampling, floor=floor))
    assert stats[:7, 2:].isnan().all() and ((stats[:7, :2] >= 0) & (stats[:7, :2] < 77)).all()
    assert torch.equal(stats[7:], clean[7:])


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("soft_cap", [0.0, 30.0])
def test_the_floor_matches_the_reference(kernels, vocabulary, soft_cap):
    logits, sampling = rough_logits(vocabulary), mixed_draws(soft_cap=soft_cap)
    top_k, top_p = cycle(0, 1, 40, 700, 1e9), cycle(0.9, 1, 0.37, 1e-9)
    expected = REFERENCE.logit_floor(logits.double(), sampling, top_k, top_p).float()
    assert torch.equal(kernels.logit_floor(logits, sampling, top_k, top_p), expected)


def test_a_row_does_not_depend_on_the_batch(kernels):
    logits, sampling, top_k, top_p = rough_logits(1003), mixed_draws(), cycle(0, 50), cycle(0.9, 1, 0.5)

    def run(rows):
        some, scratch = (
            SamplingMetadata(sampling.temperature[rows], sampling.uniform[rows], None, 4, 20.0),
            logits[rows].clone(),
        )
        floor = kernels.logit_floor(scratch, some, top_k[rows], top_p[rows])
        stats = kernels.reduce_vocab(scratch, replace(some, floor=floor), keep_probabilities=True)
        return torch.cat([floor[:, None], stats, scratch], dim=1)

    assert_rows_are_independent(run, ROWS)
