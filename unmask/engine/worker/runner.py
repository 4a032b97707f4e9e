"""Owns all that lives on the device: the model, its KV pages and the vocabulary head."""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate
from math import ceil
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.decoders.plan import Insert
from unmask.engine.worker.graphs import GRAPH_ROWS, Graphs, request_bucket, row_bucket
from unmask.engine.worker.head import Head
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.engine.worker.packing import InputBatch, Packed, buffer_length, unpack
from unmask.engine.worker.read_rows import Pair, ReadRows, needed_rows, select
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.cpu.tapes import Tapes
from unmask.kernels.interface import KVCache
from unmask.kernels.staging import StagingBuffer
from unmask.models.base import Model, SideInputs
from unmask.scheduler.request import Request, ScheduledRequest

logger = logging.getLogger(__name__)

PAGE_UPDATE_BYTES = 2**20  # staged beside a forward's rows
# Picking out the rows that are read takes about as long as so many multiply-adds. Where leaving out the others would
# save fewer, all rows go on. The CPU's figure is measured, and the GPU's is 20 microseconds at an H100's rated speed.
CPU_PICKING_COST, GPU_PICKING_COST = 4e6, 1e10
LAYER_WEIGHTS = 12  # roughly those that a row meets in one layer, over the square of the hidden size
MIN_UNREAD = 8  # A product of so few rows mostly waits for its weights, so leaving out fewer gains no time.

Part = Literal["whole", "first", "second"]  # of a forward


class Begun(NamedTuple):
    """A forward that has been launched as far as every row goes."""

    packed: Packed
    buffer: Tensor  # the device's copy of `packed.buffer`
    result: Tensor  # the last layer's input if the forward is cut, and otherwise the hidden states


class Runner:
    failure: str | None = None  # why no forward can run any more
    graphs: Graphs | None = None
    tapes: Tapes | None = None

    def __init__(self, model: Model, config: EngineConfig, banned: int, head: bool = True) -> None:
        """`banned` is the token that is never proposed. Only the first tensor-parallel rank has a `head`.

        The runner has no KV pages until `warm_up.make_ready` gives it some.
        """
        self.model, self.kernels, self.device = model, model.kernels, model.kernels.device
        self.page_size = config.page_size
        cost = CPU_PICKING_COST if self.device.type == "cpu" else GPU_PICKING_COST
        self.min_unread = max(ceil(cost / (LAYER_WEIGHTS * model.hidden_size**2)), MIN_UNREAD)  # worth leaving out
        self.budget = budget = KVBudget(model, config, self.device.type)
        self.max_rows, self.max_requests = budget.max_rows, budget.max_requests
        self.has_head, self.num_ranks = head, config.tensor_parallel_size
        if head:
            self.head = Head(model, banned, self.max_requests, self.max_rows, config.logits_processors)
        self._batch = InputBatch(self.max_requests, budget.pages_per_request, self.page_size, model.sliding_window > 0)
        self._tables = torch.from_numpy(np.zeros(self._batch.tables.shape, np.int32)).to(self.device)
        row_bytes = 4 * buffer_length(self.max_rows, self.max_requests + 1)
        self._staging = StagingBuffer(self.device, row_bytes + max(PAGE_UPDATE_BYTES, 8 * self.max_rows))
        self.hidden = self._rows_buffer()  # at a fixed address, for graphs' results and for a second part's input
        self._vectors = self._rows_buffer() if model.takes_side_inputs else None
        if isinstance(self.kernels, CpuKernels) and not config.enforce_eager and config.tensor_parallel_size == 1:
            self.tapes = Tapes(self.kernels)  # recorded calls, which would miss an exchange between ranks

    def use_pages(self, sizes: PoolSizes) -> None:
        """Replaces the KV pool. A forward's graph holds the pool's addresses, so this comes before any is recorded."""
        self.num_pages, self.num_sliding_pages = sizes.full, sizes.sliding
        self.caches: list[KVCache] = [
            self.kernels.new_kv_cache(sizes.sliding if window else sizes.full, self.page_size, *shape)
            for shape, window in zip(self.model.kv_shapes, self.model.kv_windows, strict=True)
        ]

    def use_static_buffers(self, capture: bool = False) -> None:
        """From now on every step is padded to a bucket, so that a warm-up can meet all its shapes."""
        self.hidden.zero_()
        self.graphs = Graphs(self.device, capture)

    def embed_images(self, scheduled: list[ScheduledRequest]) -> dict[str, str]:
        """Runs the vision tower on the images among these rows. Returns the reason for each request that has to end."""
        faults: dict[str, str] = {}
        if self.model.vision is None:
            return faults
        for number, insert in self._inserts(scheduled):
            if insert.image and insert.vectors is None:
                try:
                    insert.vectors = self.model.vision.embed(insert.image)
                except Exception as error:  # out of memory, say, which must not take other requests down
                    logger.exception("The vision tower failed on request %s", scheduled[number].request.id)
                    faults[scheduled[number].request.id] = f"the vision tower raised {error!r}"
        return faults

    def forward(self, scheduled: list[ScheduledRequest]) -> Begun:
        """Launches the rows' forward, as far as all of them go. `finish` has to follow."""
        padded = self.bucket(sum(rows.count for rows in scheduled), len(scheduled)) if self.graphs else None
        inserts = self._inserts(scheduled)
        begun = self.execute(self._batch.pack(scheduled, padded, inserts))
        for number, insert in inserts:
            if insert.image and insert.end <= scheduled[number].end:
                insert.vectors = None  # its KV is final after this forward
        return begun

    def finish(self, begun: Begun, scheduled: list[ScheduledRequest], wanted: NDArray[np.int64]) -> Tensor:
        """Launches the rest of the forward, and returns its hidden states. The next forward reuses them.

        Only the `wanted` rows are sure to have theirs. Any other row, and any padding after them, may hold anything.
        """
        packed, _, hidden = begun
        pairs = _pairs(scheduled) if packed.has_pairs else {}
        if self.is_cut(packed.rows):
            hidden = self.execute_rest(begun, self._read_rows(packed, wanted, pairs.values()))
        for request, (guided, unconditional) in pairs.items():
            # The head is linear, so classifier-free guidance, c + w (c - u), can be applied before it.
            hidden[guided].lerp_(hidden[unconditional], -request.plan.guidance)
        return hidden

    def is_cut(self, rows: int) -> bool:
        """Whether a forward of so many rows, padding included, runs in two parts."""
        return rows > self.min_unread and self.model.read_block > 0

    def execute(self, packed: Packed) -> Begun:
        """Runs packed rows as far as all go. Under tensor parallelism, this also sends them to the other ranks."""
        buffer = self._upload(packed)
        return Begun(packed, buffer, self._launch(self._opening(packed.rows), buffer, packed))

    def execute_rest(self, begun: Begun, read: ReadRows | None) -> Tensor:
        """Runs the second part of a forward that is cut, by default on all rows. Like `execute`, on every rank."""
        packed, buffer, x = begun
        if read is None:
            if x is not self.hidden:
                self.hidden[: packed.rows] = x
            return self._launch("second", buffer, packed)
        if not (count := len(read.numbers)):
            return x
        self._staging.clear()  # The device takes copies and kernels in order, so the first part keeps its inputs.
        buffer, numbers = self._staging.put(read.packed.buffer), self._staging.put(read.numbers)
        self._staging.upload()
        self.hidden[:count] = x.index_select(0, numbers)
        own = self._launch("second", buffer, read.packed)[:count]
        return x.index_copy_(0, numbers, own.clone() if x is self.hidden else own)

    def execute_padding(self, rows: int) -> None:
        """Runs so many rows of padding, which write no KV."""
        self.finish(self.execute(self._batch.pack([], self.bucket(rows, 1))), [], np.arange(rows))

    def padding_work(self, rows: int, requests: int) -> dict[Hashable, Callable[[], None]]:
        """What a bucket's graphs capture, by their keys. Until the next forward, these functions run only padding."""
        packed = self._batch.pack([], (rows, requests))
        buffer, parts = self._upload(packed), [self._opening(rows)]
        if self.is_cut(self.max_rows):  # Any number of a larger forward's rows may be read.
            parts.append("second")
        return dict(self._graph_work(part, buffer, packed) for part in parts)

    def with_other_ranks(self, call: Callable[..., object]) -> AbstractContextManager[None]:
        """While the block runs, each other rank gives its `WeightControl` to `call`. Leaving it waits for them."""
        return nullcontext()

    def check(self) -> None:
        """Raises if the results that have just come from the device cannot be trusted."""

    def close(self) -> None:
        """Ends any helper processes."""

    def bucket(self, rows: int, requests: int) -> tuple[int, int]:
        """The rows and requests that a forward is padded to."""
        rows = row_bucket(rows, self.max_rows)
        return rows, request_bucket(requests, rows, self.max_requests)

    def _opening(self, rows: int) -> Part:
        return "first" if self.is_cut(rows) else "whole"

    def _read_rows(self, packed: Packed, wanted: NDArray[np.int64], pairs: Iterable[Pair]) -> ReadRows | None:
        """The rows that the second part needs, or None if so few others are left that all may as well go on."""
        most = packed.rows - self.min_unread
        if len(wanted) > most:
            return None
        numbers = needed_rows(packed, wanted, pairs, self.model.read_block)
        read = select(packed, numbers, self.bucket if self.graphs else None)
        return read if read.packed.rows <= most else None

    def _launch(self, part: Part, buffer: Tensor, packed: Packed) -> Tensor:
        """Runs a part of a forward: from its graph or its tape, if it is small enough to have one."""
        if not self.graphs:
            run = partial(self._run, part, buffer, packed.rows, packed.requests)
            return self.tapes.run((part, buffer.data_ptr(), packed.requests), packed.rows, run) if self.tapes else run()
        key, work = self._graph_work(part, buffer, packed)
        if packed.rows > GRAPH_ROWS:
            work()
        else:
            self.graphs.run(key, work)
        return self.hidden

    def _graph_work(self, part: Part, buffer: Tensor, packed: Packed) -> tuple[Hashable, Callable[[], None]]:
        rows, requests = packed.rows, packed.requests

        def work() -> None:
            self.hidden[:rows] = self._run(part, buffer, rows, requests)

        return (part, rows, requests), work

    def _run(self, part: Part, buffer: Tensor, rows: int, requests: int) -> Tensor:
        ids, modes, batch = unpack(buffer, rows, requests, self._tables)
        if part == "second":
            return self.model.second_part(self.hidden[:rows], batch, self.caches[-1], modes)
        side = None if self._vectors is None else SideInputs(modes, self._vectors[:rows])
        run = self.model.first_part if part == "first" else self.model.run
        return run(ids, batch, self.caches, side)

    def _upload(self, packed: Packed) -> Tensor:
        self._staging.clear()
        buffer = self._staging.put(packed.buffer)
        updates = self._staging.put(packed.page_updates) if packed.page_updates.size else None
        self._staging.upload()
        if updates is not None:
            self._tables.view(-1)[updates[0]] = updates[1]
        if self._vectors is not None:
            self._vectors[: packed.rows].zero_()
            for row, values in packed.vectors:
                self._vectors[row : row + len(values)] = values
        return buffer

    def _inserts(self, scheduled: list[ScheduledRequest]) -> list[tuple[int, Insert]]:
        """The inserts that have rows in this forward, each with its request's number."""
        return [
            (number, insert)
            for number, rows in enumerate(scheduled if self.model.takes_side_inputs else ())
            for insert in rows.plan.inserts
            if insert.start < rows.end and insert.end > rows.start
        ]

    def _rows_buffer(self) -> Tensor:
        return torch.empty(self.max_rows, self.model.hidden_size, dtype=self.kernels.dtype, device=self.device)


def _pairs(scheduled: list[ScheduledRequest]) -> dict[Request, Pair]:
    """For each unconditional sequence of classifier-free guidance: the rows that it guides, and its own."""
    ends = accumulate(rows.count for rows in scheduled)
    own = {rows.request: slice(end - rows.count, end) for rows, end in zip(scheduled, ends, strict=True)}
    return {each: (own[each.partner], rows) for each, rows in own.items() if each.follows and each.partner}
