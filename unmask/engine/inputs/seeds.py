"""Chooses the seeds of requests that bring none."""

import secrets
import threading

import numpy as np
from xxhash import xxh3_64_intdigest

from unmask.config.sampling import SETTINGS, SamplingParams

COUNTERS = 2**20  # a fixed number, so that a server's memory does not grow with the prompts that it has seen


class Seeds:
    """Under an engine's seed, a request's seed is a hash of what it asks and of how often that has been asked before.

    So it does not depend on what else the engine serves. Two different requests share a counter once in a million
    pairs, and even then get different seeds.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._counts = np.zeros(0 if seed is None else COUNTERS, np.uint64)
        self._lock = threading.Lock()

    def of(self, token_ids: list[int], params: SamplingParams) -> int:
        if params.seed is not None:
            return params.seed % 2**64
        if self._seed is None:
            return secrets.randbits(64)
        asked = {name: value for name, value in params.given().items() if SETTINGS[name].in_seed}
        key = xxh3_64_intdigest(ascii((token_ids, asked)).encode(), self._seed % 2**64)
        with self._lock:
            self._counts[key % COUNTERS] += 1
            return xxh3_64_intdigest(self._counts[key % COUNTERS].tobytes(), key)
