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


def mix(state: NDArray[np.uint64], counter: ArrayLike) -> NDArray[np.uint64]:
    """Stirs a counter into 64 bits of state, with SplitMix64's finalizer."""
    state = state + np.asarray(counter).astype(np.uint64)
    state += np.uint64(0x9E3779B97F4A7C15)
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state


def answer_seeds(seed: int, n: int) -> list[int]:
    """The same as `random_bits(seed, range(n), 0, Stream.SAMPLE)`, in plain integers, which is far quicker."""
    key = _mix_one(_mix_one(_mix_one(0, seed), Stream.SAMPLE), 0)
    return [_mix_one(key, index) for index in range(n)]


def _mix_one(state: int, counter: int) -> int:
    state = (state + counter + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def step_key(seed: ArrayLike, step: ArrayLike, stream: Stream) -> NDArray[np.uint64]:
    """The state that all the positions of one request's step share."""
    return mix(mix(mix(np.zeros(1, np.uint64), seed), int(stream)), step)


def as_uniform(bits: NDArray[np.uint64]) -> NDArray[np.float32]:
    return (bits >> np.uint64(40)).astype(np.int32).astype(np.float32) * np.float32(2**-24)


def random_bits(seed: ArrayLike, position: ArrayLike, step: ArrayLike, stream: Stream) -> NDArray[np.uint64]:
    """64 bits for each element of the broadcast arguments."""
    return mix(step_key(seed, step, stream), position)


def uniform(seed: ArrayLike, position: ArrayLike, step: ArrayLike, stream: Stream) -> NDArray[np.float32]:
    """Uniform in [0, 1)."""
    return as_uniform(random_bits(seed, position, step, stream))
