"""Finds the length of a gap, by showing the model the gap at each length that it may have."""

import numpy as np
from numpy.typing import NDArray


class LengthSearch:
    """Tries each length once, from the longest down, and ends on the one at which the masks' mean entropy is lowest.

    A model is surest of a gap that is as long as the missing text. With a single length there is nothing to try.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self.length = longest  # the one to try next, or the one found once it is `done`
        self.done = shortest == longest
        self.trials = 0 if self.done else longest - shortest + 1
        self._shortest = shortest
        self._tried: list[tuple[float, int]] = []  # each mean entropy, with its length

    def record(self, entropies: NDArray[np.float32]) -> None:
        """Takes the entropy at each mask of a gap of `length`, and moves on."""
        self._tried.append((float(entropies.mean()), self.length))
        self.done = self.length == self._shortest
        self.length = min(self._tried)[1] if self.done else self.length - 1
