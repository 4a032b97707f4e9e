"""The Triton vocabulary reduction equals the reference."""

import pytest
import torch

from tests.kernels.triton_pair import Pair
from unmask.kernels.interface import SamplingMetadata, Stat
from unmask.kernels.triton.vocab import SEGMENT

WIDE = 2 * SEGMENT + 77


def compare(pair, logits, sampling):
    ours, theirs = logits.to(pair.device, copy=True), logits.clone()
    actual = pair.triton.reduce_vocab(ours, pair.metadata(sampling), keep_probabilities=True).cpu()
    expected = pair.reference.reduce_vocab(theirs, sampling, keep_probabilities=True)
    assert torch.equal(actual[:, : Stat.PROBABILITY], expected[:, : Stat.PROBABILITY])
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=1e-5)
    torch.testing.assert_close(ours.cpu(), theirs, rtol=2e-4, atol=1e-8)


@pytest.mark.parametrize(("vocabulary", "gpu_tiles"), [(37, True), (WIDE, False)])
@pytest.mark.parametrize(("soft_cap", "floored", "banned"), [(0, False, -1), (5.0, True, 7), (0, True, 36)])
def test_random_rows(device, vocabulary, gpu_tiles, soft_cap, floored, banned):
    pair = Pair(device, gpu_tiles=gpu_tiles)
    logits = pair.random(13, vocabulary, scale=3)
    logits[:, 20:25] = -torch.inf
    logits[::3, banned] = 14
    uniform = torch.rand(13, generator=pair.generator)
    uniform[:4] = torch.tensor([-1, -1, 0, -1])
    floor = logits.topk(13).values.diagonal() if floored else None  # row 0 keeps only the banned token
    compare(pair, logits, SamplingMetadata(torch.linspace(0.3, 2, 13), uniform, floor, banned, soft_cap))


@pytest.mark.parametrize("soft_cap", [0, 30.0])
def test_ties_empty_segments_and_extremes(device, soft_cap):
    pair = Pair(device, gpu_tiles=False)
    logits, floor = pair.random(6, WIDE), torch.full((6,), -torch.inf)
    logits[:2, [SEGMENT + 5, SEGMENT + 9, WIDE - 1]] = 9  # a tie for the best, within and across segments
    floor[1] = 20
    logits[2, : 2 * SEGMENT] = -torch.inf
    logits[3, 3] = 25  # the banned token leaves the others no weight
    logits[5] *= 1e4
    temperature = torch.tensor([1, 1, 1, 1e-3, 1e-30, 1])
    compare(
        pair, logits, SamplingMetadata(temperature, torch.tensor([-1, 0.9, 0.5, 0.5, 0.99, -1]), floor, 3, soft_cap)
    )


def test_the_largest_uniform_never_picks_a_token_without_weight(device):
    pair = Pair(device, gpu_tiles=False)
    logits = pair.random(8, WIDE)
    logits[:, SEGMENT + 100 :] = -torch.inf
    sampling = SamplingMetadata(torch.ones(8), torch.full((8,), 1 - 2.0**-24), banned=SEGMENT + 99)
    stats = pair.triton.reduce_vocab(logits.to(device), pair.metadata(sampling))
    assert stats[:, Stat.TOKEN].tolist() == [SEGMENT + 98] * 8


@pytest.mark.slow
def test_the_largest_vocabulary(device):
    pair = Pair(device, gpu_tiles=False)
    logits = pair.random(1, 262_144, scale=4)
    sampling = SamplingMetadata(torch.tensor([0.8]), torch.tensor([0.97]), soft_cap=30.0)
    actual = pair.triton.reduce_vocab(logits.to(device, copy=True), pair.metadata(sampling))
    torch.testing.assert_close(actual.cpu(), pair.reference.reduce_vocab(logits, sampling), rtol=2e-4, atol=1e-7)


@pytest.mark.parametrize("soft_cap", [0, 30.0])
def test_a_broken_row_gets_valid_ids_and_nan_and_harms_no_other(device, soft_cap):
    pair = Pair(device, gpu_tiles=False)
    logits = pair.random(8, WIDE)
    logits[0, -1] = logits[1, 3] = logits[2] = torch.nan
    logits[3, 9] = logits[4, 3] = torch.inf
    logits[5:7] = -torch.inf
    logits[6, 3] = 1
    sampling = SamplingMetadata(torch.ones(8), torch.full((8,), 0.5), banned=3, soft_cap=soft_cap)
    stats = pair.triton.reduce_vocab(logits.to(device, copy=True), pair.metadata(sampling)).cpu()
    assert all(token in range(WIDE) for token in stats[:, : Stat.PROBABILITY].flatten().tolist())
    assert stats[:7, Stat.PROBABILITY :].isnan().all()
    torch.testing.assert_close(stats[7], pair.reference.reduce_vocab(logits, sampling)[7], rtol=2e-4, atol=1e-6)


def floors(device, logits, top_k, top_p, temperature=1.0, soft_cap=0.0):
    """Ours and the reference's. Settings are one for all rows, or one for each."""
    pair = Pair(device)
    top_k, top_p, temperature = (torch.as_tensor(x).float().expand(len(logits)) for x in (top_k, top_p, temperature))
    sampling = SamplingMetadata(temperature, torch.zeros(len(logits)), soft_cap=soft_cap)
    ours = pair.triton.logit_floor(logits.to(device), pair.metadata(sampling), top_k.to(device), top_p.to(device))
    return ours.cpu(), pair.reference.logit_floor(logits.double(), sampling, top_k, top_p).float()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize(("vocabulary", "soft_cap"), [(20, 0.0), (200, 5.0), (WIDE, 0.0)])
def test_floors_of_mixed_rows(device, vocabulary, soft_cap):
    logits = normal(10, vocabulary) * 3 + torch.tensor([0, -40, 0, 0, 9, 0, 0, 0, 0, 0])[:, None] * (not soft_cap)
    logits[:, 3:9] = -torch.inf
    top_k, top_p = [0, 5, 0, 20, 1, 0, 150, 0, 10**6, 0], [1, 1, 0.9, 0.7, 0.5, 1e-9, 1, 0.99, 0.8, 0.4]
    assert torch.equal(*floors(device, logits, top_k, top_p, torch.linspace(0.3, 2, 10), soft_cap))


@pytest.mark.slow
def test_floors_with_ties_and_extremes(device):
    logits = normal(9, 300).round()  # both zeros too
    logits[3] = 1 + torch.arange(300) * 2.0**-23  # adjacent floats
    logits[4] = normal(300) * 1e37
    logits[5, 4:] = -torch.inf
    logits[6] = -2.5
    logits[7, 32:64] += torch.linspace(8, 9, 32)  # one group holds the whole nucleus
    top_k, top_p = [150, 30, 0, 77, 299, 9, 7, 0, 0], [1, 0.9, 0.6, 1, 1, 1, 0.5, 0.9, 0.9]
    assert torch.equal(*floors(device, logits, top_k, top_p, [1] * 8 + [1e-30]))


@pytest.mark.slow
def test_floors_of_the_largest_vocabulary(device):
    assert torch.equal(*floors(device, normal(2, 262_144) * 4, [64, 0], [0.95, 0.8], 0.8, 30.0))


def test_the_floor_of_a_broken_row_harms_no_other(device):
    logits = normal(6, 100)
    logits[0, 5] = logits[1] = torch.nan
    logits[2, 7], logits[3] = torch.inf, -torch.inf
    logits[4, 9] = -torch.nan
    ours, theirs = floors(device, logits, [3, 3, 0, 0, 0, 8], [1, 0.5, 0.5, 0.5, 0.5, 0.9])
    assert not ours.isnan().any() and torch.equal(ours[[0, 3, 5]], theirs[[0, 3, 5]])


@pytest.mark.slow
@pytest.mark.parametrize("soft_cap", [0, 30.0])
def test_floors_of_flat_rows_are_exact_whether_or_not_the_sample_misleads(device, soft_cap):
    logits = normal(5, 12_345)
    token = torch.arange(12_345)
    sampled = token % 32 == token // 32 % 32
    logits[2, sampled], logits[3, sampled] = -9, 0.5
    logits[4] = logits[4].round()  # too many ties to gather
    assert torch.equal(*floors(device, logits, 0, [0.9, 0.97, 0.9, 0.9, 0.9], 1.0, soft_cap))
