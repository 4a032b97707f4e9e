"""A batch's ranks and draws, against plain Python."""

import math
import random

import numpy as np
import pytest

from unmask import SamplingParams
from unmask.sampler.batch import OpenBlock, SampleBatch, SampleRequest
from unmask.sampler.random import Stream


def block_of(candidates, editable=0, seed=0):
    request = SampleRequest("", SamplingParams(), seed, frozenset(), [], draw_step=seed % 7)
    positions = list(range(candidates + editable))
    return OpenBlock(request, 0, 0.0, candidates=positions[:candidates], editable=positions[candidates:])


@pytest.mark.parametrize(
    "sizes", [[(5, 0), (1, 0), (32, 0)], [(4, 3), (0, 2), (9, 9)], [(2**14, 1)] + [(1, 0)] * 2**13]
)
def test_ranks_go_by_tier_then_score_then_position(sizes):
    """The last batch is too large for the quick way of sorting."""
    rng, batch = random.Random(0), SampleBatch([block_of(*size) for size in sizes])
    scores = rng.choices([-1.5, 0.0, 0.25, 0.5, math.nan, math.inf], k=len(batch))
    tiers, expected, start = rng.choices(range(4), k=len(batch)), [0] * len(batch), 0
    for candidates, editable in sizes:
        own = range(start, start + candidates + editable)
        keys = [
            (tiers[i] if i < start + candidates else 4, -scores[i] if math.isfinite(scores[i]) else 9, i) for i in own
        ]
        for place, (_, _, i) in enumerate(sorted(keys)):
            expected[i] = place
        start = own.stop
    assert batch.rank(np.array(scores), np.array(tiers)).tolist() == expected


def test_a_draw_is_splitmix_of_its_seed_stream_step_and_position():
    def draw(*counters):
        state = 0
        for counter in counters:
            state = (state + counter + 0x9E3779B97F4A7C15) % 2**64
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return (state >> 40) / 2**24

    seeds = [3, 2**64 - 1]
    expected = [draw(seed, Stream.TOKEN, seed % 7, position) for seed in seeds for position in range(3)]
    assert SampleBatch([block_of(3, seed=seed) for seed in seeds]).uniform(Stream.TOKEN).tolist() == expected
