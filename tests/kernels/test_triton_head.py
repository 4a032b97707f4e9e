"""The head's product that writes no logits, and the log-probabilities, equal the reference."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.triton_pair import BF16, DTYPES, F16, F32, Pair
from unmask.kernels.interface import SamplingMetadata, Score, Stat
from unmask.kernels.triton.tables import Entry, Tile, type_name

ROUNDING = {F32: 2e-4, BF16: 2e-2, F16: 3e-3}  # of a probability


def use_product(kernels, tile):
    """Gives the backend a table by which the product runs for any count of rows."""
    entry = Entry(("head",), (type_name(kernels.dtype),), type_name(kernels.dtype), (1, None), tile)
    kernels.launch = replace(kernels.launch, target=replace(kernels.launch.target, tuned=(entry,)))


def sample(pair, x, matrix, sampling, keep=True):
    """Ours, which must leave the room for logits alone, and the reference's in float64."""
    head, scratch = pair.triton.new_weight(matrix.shape, pair.dtype), torch.zeros(len(x), len(matrix)).to(pair.device)
    head.write(0, matrix)
    ours = pair.triton.sample_hidden(pair.activations(x), head, scratch, pair.metadata(sampling), keep)
    assert not scratch.any()
    return ours, pair.reference.sample_logits(x.double() @ matrix.double().T, sampling, True)


def compare(pair, *arguments):
    ours, theirs = sample(pair, *arguments)
    assert torch.equal(ours.stats[:, : Stat.PROBABILITY].cpu(), theirs.stats[:, : Stat.PROBABILITY].float())
    torch.testing.assert_close(ours.stats.cpu(), theirs.stats.float(), rtol=3e-4, atol=3e-5)
    assert ours.probabilities.dtype == pair.dtype
    torch.testing.assert_close(
        ours.probabilities.cpu().double(), theirs.probabilities, rtol=ROUNDING[pair.dtype], atol=2e-7
    )


@pytest.fixture
def pair(device):
    pair = Pair(device, BF16, gpu_tiles=False)
    use_product(pair.triton, Tile(16, 128))
    return pair


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "vocabulary", "depth", "soft_cap", "banned"),
    [(19, 515, 200, 5.0, 130), (3, 37, 8, 0.0, -1), (16, 257, 64, 0.0, 256), (5, 256, 72, 30.0, 0)],
)
def test_random_rows(device, dtype, rows, vocabulary, depth, soft_cap, banned):
    pair = Pair(device, dtype, gpu_tiles=False)
    use_product(pair.triton, Tile(16, 128))
    x, matrix = pair.random(rows, depth), pair.random(vocabulary, depth, scale=3 * depth**-0.5)
    matrix[banned] = (x[1] * 10 / depth).to(dtype)  # In this row the banned token is the likeliest.
    uniform = torch.rand(rows, generator=pair.generator)
    uniform[::4] = -1
    compare(pair, x, matrix, SamplingMetadata(torch.linspace(0.3, 2, rows), uniform, None, banned, soft_cap))


@pytest.mark.slow
def test_an_h100_writes_no_logits_for_many_rows(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tile was measured for sm_90")
    pair = Pair(device, BF16)
    x, matrix = pair.random(130, 72), pair.random(300, 72, scale=0.5)
    uniform = torch.where(torch.arange(130) % 16 == 1, torch.rand(130, generator=pair.generator), -1)
    compare(pair, x, matrix, SamplingMetadata(torch.full((130,), 0.7), uniform, None, 299, 30.0))


@pytest.mark.parametrize("soft_cap", [0.0, 30.0])
def test_ties_and_extremes(pair, soft_cap):
    logits = pair.random(8, 300)
    logits[:2, [133, 140, 299]] = 9  # a tie for the best, within and across tiles
    logits[2, [200, 201]] = 7
    logits[3, 3] = 25  # the banned token leaves the others no weight
    logits[5] *= 2**13
    logits[6] = 0
    logits[7] = -2 * logits[7].abs() - 4
    temperature = torch.tensor([1, 1, 1e-6, 1e-3, 1e-6, 1, 1, 1])
    uniform = torch.tensor([-1, 0.9, 0.7, 0.5, 0.99, -1, 0.5, 1 - 2.0**-24])
    matrix = logits.T.to(BF16).float()
    compare(pair, torch.eye(8), matrix, SamplingMetadata(temperature, uniform, None, 3, soft_cap))


def test_evenly_spaced_uniforms_draw_each_token_in_proportion(pair):
    x, matrix = pair.random(1, 16).expand(64, 16), pair.random(200, 16, scale=0.6)
    sampling = SamplingMetadata(torch.ones(64), (torch.arange(64) + 0.5) / 64)
    ours, theirs = sample(pair, x, matrix, sampling, keep=False)
    drawn = ours.stats[:, Stat.TOKEN].cpu().long().bincount(minlength=200)
    assert ours.probabilities is None and (drawn.cumsum(0) - 64 * theirs.probabilities[0].cumsum(0)).abs().max() < 0.51


@pytest.mark.slow
@pytest.mark.parametrize("soft_cap", [0.0, 30.0])
@pytest.mark.parametrize("broken", ["row", 3, 131])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_valid_ids_and_nan(pair, soft_cap, broken, value):
    x, matrix = pair.random(3, 16).abs(), pair.random(140, 16)
    (x[1] if broken == "row" else matrix[broken]).fill_(value)
    ours, theirs = sample(pair, x, matrix, SamplingMetadata(torch.ones(3), torch.full((3,), 0.5), None, 3, soft_cap))
    stats, expected = ours.stats.cpu()[:, Stat.PROBABILITY :], theirs.stats[:, Stat.PROBABILITY :].float()
    assert all(token in range(140) for token in ours.stats[:, : Stat.PROBABILITY].flatten().tolist())
    assert stats[1].isnan().all()
    torch.testing.assert_close(stats, expected, rtol=3e-4, atol=3e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sampling_from_logits_leaves_them_as_they_were(device, dtype):
    pair = Pair(device, dtype, gpu_tiles=False)
    logits = pair.random(3, 2100, scale=3)
    sampling = SamplingMetadata(torch.ones(3), torch.tensor([-1, 0.2, 0.7]), torch.tensor([-9.0, 0, 4]), 5, 30.0)
    ours = pair.triton.sample_logits(kept := logits.to(device, copy=True), pair.metadata(sampling), True)
    assert pair.triton.keeps_logits and torch.equal(kept.cpu(), logits)
    theirs = pair.reference.sample_logits(logits, sampling, True)
    torch.testing.assert_close(ours.stats.cpu(), theirs.stats, rtol=2e-4, atol=1e-5)
    pair.check(ours.probabilities, theirs.probabilities)


def scores(pair, logits, rows, tokens, top, soft_cap=0.0):
    rows = None if rows is None else torch.tensor(rows, device=pair.device)
    return pair.triton.score_tokens(logits.to(pair.device), rows, tokens.to(pair.device), top, soft_cap).cpu()


@pytest.mark.parametrize(
    ("vocabulary", "rows", "top", "soft_cap"), [(9, None, 9, 0.0), (4200, [2, 0], 12, 30.0), (513, [1], 0, 5.0)]
)
def test_log_probabilities(device, vocabulary, rows, top, soft_cap):
    pair = Pair(device)
    logits, tokens = pair.random(3, vocabulary, scale=4), torch.tensor([vocabulary - 1, 0, 4])[: len(rows or "all")]
    logits[0, 2:6] += 20  # several of the likeliest lie side by side
    expected = pair.reference.score_tokens(logits.double(), rows, tokens, top, soft_cap).float()
    torch.testing.assert_close(scores(pair, logits, rows, tokens, top, soft_cap), expected, rtol=0, atol=3e-5)


def test_log_probabilities_with_ties_and_logits_that_are_not_finite(device):
    logits = torch.full((4, 600), -torch.inf)
    logits[0, [599, 300, 7, 301]] = torch.tensor([1.0, 1, 1, 2])
    logits[1, 8], logits[2, 500] = torch.nan, torch.inf
    found = scores(Pair(device), logits, None, torch.full((4,), 300), 6)
    ids, logprobs = found[:, len(Score) :].chunk(2, dim=1)
    assert ids[0].tolist() == [301, 7, 300, 599, 0, 1] and found[0, Score.RANK] == 2
    torch.testing.assert_close(logprobs[0], logits[0].log_softmax(0)[ids[0].long()])
    assert found[1:, Score.LOGPROB].isnan().all() and all(token in range(600) for token in ids.flatten().tolist())
