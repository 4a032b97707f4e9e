"""The CPU backend's log-probabilities and soft cap, against the reference in float64."""

import pytest
import torch

from tests.kernels.cpu_support import REFERENCE, assert_close, assert_rows_are_independent, every_build, normal
from unmask.kernels.interface import Score

pytestmark = every_build


@pytest.mark.parametrize(
    ("vocabulary", "top", "cap"), [(2, 2, 0.0), (9, 9, 5.0), (256, 0, 30.0), (1003, 64, 0.0), (5001, 20, 30.0)]
)
def test_scores_match_the_reference(kernels, vocabulary, top, cap):
    logits, tokens = 4 * normal(4, vocabulary), torch.tensor([vocabulary - 1, 0, 1, 1])
    logits[1] = logits[1].sort().values  # each token displaces all that came before it
    logits[2] -= 30
    for rows in (None, torch.tensor([3, 0, 0, 2])):
        expected = REFERENCE.score_tokens(logits.double(), rows, tokens, top, cap).float()
        torch.testing.assert_close(kernels.score_tokens(logits, rows, tokens, top, cap), expected, rtol=0, atol=3e-5)


def test_ties_and_logits_that_are_not_finite(kernels):
    logits = torch.full((4, 600), -torch.inf)
    logits[0, [599, 300, 7, 301]] = torch.tensor([1.0, 1, 1, 2])
    logits[1, 2], logits[1, 300], logits[2, 500] = torch.nan, 1, torch.inf
    found = kernels.score_tokens(logits, None, torch.full((4,), 300), 6, 0.0)
    ids, logprobs = found[:, len(Score) :].chunk(2, dim=1)
    assert ids[0].tolist() == [301, 7, 300, 599, 0, 1] and found[0, Score.RANK] == 2
    assert_close(logprobs[0], logits[0].log_softmax(0)[ids[0].long()])
    assert found[1:, Score.LOGPROB].isnan().all() and all(token in range(600) for token in ids.flatten().tolist())


@pytest.mark.parametrize(("token", "top"), [(-1, 0), (8, 0), (0, 9)])
def test_what_is_outside_the_vocabulary_is_refused(kernels, token, top):
    with pytest.raises(IndexError, match="outside the vocabulary of 8"):
        kernels.score_tokens(normal(1, 8), None, torch.tensor([token]), top, 0.0)


def test_the_cap_is_a_scaled_tanh(kernels):
    logits = 40 * normal(3, 1003)
    logits[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    expected = (logits.double() / 30).tanh().float() * 30
    kernels.cap_logits(logits, 30.0)
    assert_close(logits, expected)


def test_a_row_has_the_same_bits_in_any_batch(kernels):
    logits, tokens = 9 * normal(20, 1003), torch.arange(20)

    def capped(rows):
        kernels.cap_logits(own := logits[rows].clone(), 30.0)
        return own

    assert_rows_are_independent(capped, 20)
    assert_rows_are_independent(lambda rows: kernels.score_tokens(logits[rows], None, tokens[rows], 5, 30.0), 20)
