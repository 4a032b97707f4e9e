"""Flattens a step's windows into one int32 buffer, so that a forward needs one copy to the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.decoders.inserts import Insert
from unmask.kernels.interface import AttentionBatch
from unmask.models.base import SideInputs
from unmask.sampler.batch import int32
from unmask.scheduler.request import ScheduledRequest

ROW_FIELDS = 6  # ids, positions, slots, hi, anchors, modes


@dataclass(frozen=True, slots=True)
class Packed:
    """All the inputs of one forward."""

    # The row fields, then row starts, page starts and page tables. Only the last part's length varies by step.
    buffer: NDArray[np.int32]
    rows: int
    requests: int
    padded: bool = False
    vectors: Sequence[tuple[int, Tensor]] = ()  # a first row, and the vectors from there on, already on the device

    def views(self, buffer: Tensor) -> tuple[Tensor, AttentionBatch]:
        """The token ids and the attention metadata within a device buffer that starts with a copy of this one."""
        sizes = [self.rows] * ROW_FIELDS + [self.requests + 1, self.requests]
        ids, *fields = buffer.split_with_sizes([*sizes, len(buffer) - sum(sizes)])
        del fields[ROW_FIELDS - 2]  # the modes
        return ids, AttentionBatch(*fields)

    def side_inputs(self, buffer: Tensor, room: Tensor | None) -> SideInputs | None:
        """Lays the vectors out in `room`, [at least rows, hidden], which a model without side inputs does not have."""
        if room is None:
            return None
        vectors = room[: self.rows].zero_()
        for row, values in self.vectors:
            vectors[row : row + len(values)] = values
        return SideInputs(buffer[(ROW_FIELDS - 1) * self.rows : ROW_FIELDS * self.rows], vectors)


def pack(
    windows: list[ScheduledRequest],
    page_size: int,
    padded: tuple[int, int] | None = None,
    inserts: Sequence[tuple[int, Insert]] = (),
) -> Packed:
    """`padded` is a fixed count of rows and of requests; the last request owns the padding rows.

    Each of `inserts` comes with the number of a window that it overlaps.
    """
    plans = [window.request.plan for window in windows]
    per_window: list[int] = []
    tokens: list[int] = []
    for window, plan in zip(windows, plans, strict=True):
        per_window += window.start, window.end, plan.layout.block, plan.layout.offset, len(window.request.pages)
        tokens += plan.tokens[window.start : window.end]
    start, end, block, offset, page_counts = int32(per_window).reshape(-1, 5).T
    lengths = end - start
    used = int(lengths.sum())
    rows, requests = padded or (used, len(windows))
    pages = np.frombuffer(b"".join([window.request.pages for window in windows]), np.int32)

    buffer = np.zeros(ROW_FIELDS * rows + 2 * requests + 1 + len(pages), np.int32)
    fields = buffer[: ROW_FIELDS * rows].reshape(ROW_FIELDS, rows)
    row_starts, page_starts, tables = np.split(buffer[fields.size :], [requests + 1, 2 * requests + 1])
    row_starts[1:] = used
    row_starts[1 : len(windows) + 1] = lengths.cumsum()
    row_starts[-1] = rows
    page_starts[: len(windows)] = page_counts.cumsum() - page_counts
    tables[:] = pages
    fields[2, used:] = -1

    ids, positions, slots, hi, anchors, modes = fields[:, :used]
    ids[:] = int32(tokens)
    origins = row_starts[: len(windows)] - start  # the row that each request's position 0 would have
    anchors[:] = positions[:] = np.arange(used, dtype=np.int32) - origins.repeat(lengths)
    page, within = np.divmod(positions, page_size)
    slots[:] = pages[page_starts[: len(windows)].repeat(lengths) + page] * page_size + within
    block = block.repeat(lengths)
    hi[:] = np.minimum(positions + block - (positions + offset.repeat(lengths)) % block, end.repeat(lengths))
    for window, plan, origin in zip(windows, plans, origins.tolist(), strict=True):
        for span in plan.layout.spans:
            if span.bidirectional and span.end > window.start and span.start < window.end:
                inside = slice(origin + max(span.start, window.start), origin + span.end)
                hi[inside] = span.end
                anchors[inside] = np.minimum(anchors[inside], span.max_anchor)
    vectors = []
    for number, insert in inserts:
        first, last = max(insert.start, windows[number].start), min(insert.end, windows[number].end)
        row = int(origins[number]) + first
        modes[row : row + last - first] = insert.mode
        if insert.vectors is not None:
            vectors.append((row, insert.vectors[first - insert.start : last - insert.start]))
    return Packed(buffer, rows, requests, padded is not None, vectors)
