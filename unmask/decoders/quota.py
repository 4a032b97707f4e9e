"""Quota schedules: how many of a block's masks a step has to fill."""

from collections.abc import Callable

# (step from 0, steps, block size, masks left) -> quota. A step whose quota is 0 is skipped, at no forward.
Schedule = Callable[[int, int, int, int], int]


def even(step: int, steps: int, size: int, left: int) -> int:
    """The block's size spread over its steps, the remainder first."""
    return max(1, size // steps + (step < size % steps))
