"""The CPU kernel for the repetition penalty."""

import pytest
import torch

from tests.kernels.cpu_support import BEST, every_build, ints, normal
from tests.kernels.test_penalty import check


@every_build
@pytest.mark.parametrize("vocabulary", [5, 4173])
def test_it_gives_the_bits_of_the_formula(kernels, vocabulary):
    check(kernels, vocabulary)


def test_it_refuses_a_slot_that_is_not_there():
    with pytest.raises(IndexError, match="slot"):
        BEST.penalize(normal(1, 8), ints([[1] * 8]), ints([1]), torch.ones(1))
