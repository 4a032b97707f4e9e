"""Counter-based randomness: a draw depends on its seed, position and step, and on nothing else in the batch."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Stream(IntEnum):
    """Independent draws at one position and step."""

    SAMPLE = 0  # the seeds of a request's n answers
    TOKEN = 1
    ORDER = 2
    NOISE = 3
    BLOCK_SIZE = 4


def random_bits(seed: ArrayLike, position: ArrayLike, step: ArrayLike, stream: Stream) -> NDArray[np.uint64]:
    """64 bits for each element of the broadcast arguments: SplitMix64's finalizer, once per counter."""
    state = np.zeros(1, np.uint64)
    for counter in (seed, int(stream), step, position):
        state = state + np.asarray(counter).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(seed: ArrayLike, position: ArrayLike, step: ArrayLike, stream: Stream) -> NDArray[np.float32]:
    """Uniform in [0, 1)."""
    return (random_bits(seed, position, step, stream) >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
