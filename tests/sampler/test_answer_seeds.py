"""The seeds of a request's answers."""

import pytest

from unmask.sampler.random import Stream, answer_seeds, random_bits


@pytest.mark.parametrize("seed", [0, 1, 2**63, 2**64 - 1])
def test_they_are_what_numpy_draws(seed):
    assert answer_seeds(seed, 5) == random_bits(seed, range(5), 0, Stream.SAMPLE).tolist()
