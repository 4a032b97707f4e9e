"""Quota schedules: how many of a block's masks a step has to fill."""

from collections.abc import Callable

# (step from 0, steps, block size, masks left) -> quota. A step whose quota is 0 is skipped, at no forward.
# With the same masks left, no such step follows one that has a quota.
Schedule = Callable[[int, int, int, int], int]


def even(step: int, steps: int, size: int, left: int) -> int:
    """The block's size spread over its steps, the remainder first."""
    return size // steps + (step < size % steps) or 1


def rounded_share(step: int, steps: int, size: int, left: int) -> int:
    """The masks left over the steps left, with halves rounded to even."""
    return round(left / max(1, steps - step))


def linear_noise(step: int, steps: int, size: int, left: int) -> int:
    """The share by which a noise level that falls linearly from 1 to 0.001 drops at this step, rounded down."""
    if step >= steps - 1:
        return left
    now, after = (1 - i * (1 - 0.001) / steps for i in (step, step + 1))
    return int(left * (1 - after / now))
