"""Finds the rows of a forward whose hidden states are read. The last layer needs only the KV of the others."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unmask.scheduler.request import ScheduledRequest


def read_rows(scheduled: list[ScheduledRequest], total: int, block: int) -> NDArray[np.bool_]:
    """Says for each of the forward's `total` rows, padding included, whether it is read.

    Rows are kept in aligned blocks of `block` positions: if one is read, all count as read. If no row is read, the
    first is kept anyway, so that no layer gets an empty batch.
    """
    numbers: list[int] = []
    first = 0
    for rows in scheduled:
        positions, offset = _read_positions(rows), first - rows.start
        if block > 1:
            positions = _whole_blocks(positions, block, rows.end)
        if chosen := rows.plan.rows:
            numbers += [first + bisect_left(chosen, position) for position in positions]
        else:
            numbers += [offset + position for position in positions]
        first += rows.count
    is_read = np.zeros(total, np.bool_)
    is_read[numbers or 0] = True
    return is_read


def _whole_blocks(positions: Sequence[int], block: int, end: int) -> list[int]:
    starts = {position - position % block for position in positions}
    return [position for start in starts for position in range(start, min(start + block, end))]


def _read_positions(rows: ScheduledRequest) -> Sequence[int]:
    request, plan = rows.request, rows.plan
    if request.follows and request.partner:  # Guidance mixes its rows into the same ones of its partner.
        request = request.partner
        plan = request.plan
    if not request.reads_prefix_cache:  # Its prompt is being scored.
        return range(rows.start, rows.end)
    if not rows.whole:  # It only stores a chunk of its prompt.
        return ()
    proposed = [position - plan.shift for block in plan.blocks for position in (*block.candidates, *block.editable)]
    return [*proposed, *plan.scored]
