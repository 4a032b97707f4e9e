"""Keeps the running requests' page tables, and flattens a step's rows into one int32 buffer."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.decoders.plan import Insert
from unmask.kernels.interface import AttentionBatch
from unmask.sampler.batch import int32
from unmask.scheduler.request import Request, ScheduledRequest

# For each row: its token, its mode, its position, the end of what it sees (`hi`), the end of its sliding window (its
# anchor), and where its KV goes in the full layers and in the sliding ones.
ROW_FIELDS = 7
_COLUMNS = struct.Struct("6i")  # what `pack` gathers of each request


@dataclass(frozen=True, slots=True)
class Packed:
    """All the inputs of one forward."""

    buffer: NDArray[np.int32]  # the row fields, then row starts and page starts: its length follows from the counts
    rows: int
    requests: int
    # New entries of the page tables, which stay on the device: their places, and their pages.
    page_updates: NDArray[np.int32] = field(default_factory=lambda: np.zeros((2, 0), np.int32))
    vectors: Sequence[tuple[int, Tensor]] = ()  # a first row, and the vectors from there on, already on the device
    has_pairs: bool = False  # some of its requests use classifier-free guidance


def buffer_length(rows: int, requests: int) -> int:
    return ROW_FIELDS * rows + 2 * requests + 1


def unpack(buffer: Tensor, rows: int, requests: int, tables: Tensor) -> tuple[Tensor, Tensor, AttentionBatch]:
    """Splits the device's copy of `Packed.buffer` into token ids, row modes and attention metadata."""
    fields = buffer.split_with_sizes([rows] * ROW_FIELDS + [requests + 1, requests])
    ids, modes, positions, hi, anchors, slots, sliding_slots, row_starts, page_starts = fields
    batch = AttentionBatch(positions, slots, hi, anchors, row_starts, page_starts, tables[0])
    if len(tables) > 1:
        batch = replace(batch, sliding=replace(batch, slots=sliding_slots, pages=tables[1]))
    return ids, modes, batch


def split(buffer: NDArray[np.int32], rows: int, requests: int) -> tuple[NDArray[np.int32], ...]:
    """Views of a buffer on the host: its row fields [ROW_FIELDS, rows], its row starts and its page starts."""
    fields_end = ROW_FIELDS * rows
    starts_end = fields_end + requests + 1
    return buffer[:fields_end].reshape(ROW_FIELDS, rows), buffer[fields_end:starts_end], buffer[starts_end:]


class InputBatch:
    """Packs each step's rows. A running request's slot gives it `width` entries of each page table."""

    def __init__(self, max_requests: int, width: int, page_size: int, slides: bool) -> None:
        self.tables = np.zeros((1 + slides, max_requests * width), np.int32)
        self._width = width
        self._page_size = page_size

    def pack(
        self,
        scheduled: list[ScheduledRequest],
        padded: tuple[int, int] | None = None,
        inserts: Sequence[tuple[int, Insert]] = (),
    ) -> Packed:
        """Flattens the scheduled rows, with the page-table entries that the device does not have yet.

        `padded` is a fixed count of rows and of requests. One more request is then added, which owns the padding rows.
        Each of `inserts` comes with the number of the scheduled request whose rows it overlaps.
        """
        tokens: list[int] = []
        places: list[int] = []
        pages: list[int] = []
        columns, with_spans, with_gaps = [], [], []
        for number, rows in enumerate(scheduled):
            request, plan = rows.request, rows.plan
            own, layout = plan.tokens, plan.layout
            if plan.rows:
                tokens += [own[position] for position in plan.rows]
                with_gaps.append((number, plan.rows))
            else:
                tokens += own[rows.start : rows.end]
            columns.append(_COLUMNS.pack(rows.start, rows.count, len(own), layout.block, layout.offset, request.slot))
            if not rows.repeated and (len(request.pages) > request.num_sent_pages or request.sliding_pages):
                self._add_new_pages(request, places, pages)
            if layout.spans:
                with_spans.append((number, rows))
        updates = int32(places + pages).reshape(2, -1)
        self.tables.put(*updates)

        gathered = np.frombuffer(b"".join(columns), np.int32).reshape(-1, 6)
        starts, lengths, limits, block, offset, table_slots = gathered.T
        used, count = len(tokens), len(scheduled)
        total, requests = (padded[0], padded[1] + 1) if padded else (used, count)
        buffer = np.zeros(buffer_length(total, requests), np.int32)
        fields, row_starts, page_starts = split(buffer, total, requests)
        row_starts[1:] = used
        row_starts[1 : count + 1] = lengths.cumsum()
        row_starts[-1] = total
        page_starts[:count] = table_slots * self._width
        fields[-2:, used:] = -1

        ids, modes, positions, hi, anchors, *slots = fields[:, :used]
        ids[:] = int32(tokens)
        origins = row_starts[:count] - starts  # the row that each request's position 0 would have
        positions[:] = np.arange(used, dtype=np.int32) - origins.repeat(lengths)
        for number, chosen in with_gaps:
            positions[row_starts[number] : row_starts[number + 1]] = chosen
        anchors[:] = positions
        page = positions // self._page_size
        entries, within = page_starts[:count].repeat(lengths) + page, positions - page * self._page_size
        for table, own in zip(self.tables, slots, strict=False):
            own[:] = table.take(entries) * self._page_size + within
        block = block.repeat(lengths)
        hi[:] = np.minimum(positions + block - (positions + offset.repeat(lengths)) % block, limits.repeat(lengths))
        for number, rows in with_spans:
            for span in rows.plan.layout.spans:
                if span.bidirectional and span.end > rows.start and span.start < rows.end:
                    inside = slice(*origins[number] + (max(span.start, rows.start), min(span.end, rows.end)))
                    hi[inside] = span.end
                    anchors[inside] = np.minimum(anchors[inside], span.max_anchor)
        vectors = []
        for number, insert in inserts:
            first, last = max(insert.start, scheduled[number].start), min(insert.end, scheduled[number].end)
            row = int(origins[number]) + first
            modes[row : row + last - first] = insert.mode
            if insert.vectors is not None:
                vectors.append((row, insert.vectors[first - insert.start : last - insert.start]))
        has_pairs = any(rows.request.follows for _, rows in with_spans)  # A pair's rows are always one span.
        return Packed(buffer, total, requests, updates, vectors, has_pairs)

    def _add_new_pages(self, request: Request, places: list[int], pages: list[int]) -> None:
        base = request.slot * self._width
        places += range(base + request.num_sent_pages, base + len(request.pages))
        pages += request.pages[request.num_sent_pages :]
        if request.sliding_pages:
            base += self.tables.shape[1]
            first = max(request.num_sent_sliding_pages, request.first_sliding_page)
            places += range(base + first, base + len(request.sliding_pages))
            pages += request.sliding_pages[first:]
        request.num_sent_pages, request.num_sent_sliding_pages = len(request.pages), len(request.sliding_pages)
