"""Packs the rows whose hidden states are read as a batch of their own, for the second part of a forward."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.engine.worker.packing import Packed, buffer_length, split

Pair = tuple[slice, slice]  # a guided request's rows, and those of its unconditional sequence


class ReadRows(NamedTuple):
    numbers: NDArray[np.int64]  # their places in the forward, ascending
    packed: Packed  # these rows alone, and any padding


def needed_rows(packed: Packed, wanted: NDArray[np.int64], pairs: Iterable[Pair], block: int) -> NDArray[np.int64]:
    """The `wanted` rows and those that they depend on, ascending.

    Guidance mixes in the same rows of the unconditional sequence, and an aligned `block` picks its experts together.
    """
    is_needed = np.zeros(packed.rows, np.bool_)
    is_needed[wanted] = True
    for guided, unconditional in pairs:
        is_needed[unconditional] = is_needed[guided]
    if block > 1:
        _, _, positions, *_ = split(packed.buffer, packed.rows, packed.requests)[0]
        first_rows = np.arange(packed.rows) - positions % block
        is_needed = np.isin(first_rows, first_rows[is_needed])
    return is_needed.nonzero()[0]


def select(packed: Packed, numbers: NDArray[np.int64], pad: Callable[[int, int], tuple[int, int]] | None) -> ReadRows:
    """`pad` gives the rows and requests to pad to. A padding row sees nothing."""
    fields, row_starts, page_starts = split(packed.buffer, packed.rows, packed.requests)
    starts = numbers.searchsorted(row_starts)
    (owners,) = (starts[1:] > starts[:-1]).nonzero()  # the requests that have one of these rows
    used, count = len(numbers), len(owners)
    padded = pad(used, count) if pad and used else None
    total, requests = (padded[0], padded[1] + 1) if padded else (used, count)
    buffer = np.zeros(buffer_length(total, requests), np.int32)
    own_fields, own_row_starts, own_page_starts = split(buffer, total, requests)
    own_fields[:, :used] = fields.take(numbers, axis=1)
    own_fields[-2:, used:] = -1
    own_row_starts[:count], own_row_starts[count:-1], own_row_starts[-1] = starts[owners], used, total
    own_page_starts[:count] = page_starts[owners]
    return ReadRows(numbers, Packed(buffer, total, requests))
