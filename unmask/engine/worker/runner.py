"""Owns all that lives on the device: the model, its KV pages and the vocabulary head."""

import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.decoders.plan import Insert
from unmask.engine.worker.graphs import GRAPH_ROWS, Graphs, request_bucket, row_bucket
from unmask.engine.worker.head import Head
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.engine.worker.packing import InputBatch, Packed, buffer_length, select, unpack
from unmask.engine.worker.read_rows import read_rows
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.cpu.tapes import MAX_ROWS as TAPE_ROWS
from unmask.kernels.cpu.tapes import Tapes
from unmask.kernels.interface import KVCache
from unmask.kernels.staging import StagingBuffer
from unmask.models.base import Model, ReadRows, SideInputs
from unmask.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)

PAGE_UPDATE_BYTES = 2**20  # staged beside a forward's rows
# A GPU idles while the host finds the rows that are read. With fewer rows for each request, that costs what it saves.
GPU_ROWS_A_REQUEST = 64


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
        self.rows_a_request = GPU_ROWS_A_REQUEST if self.device.type == "cuda" else 0  # for unread rows to be left out
        self.budget = budget = KVBudget(model, config, self.device.type)
        self.max_rows, self.max_requests = budget.max_rows, budget.max_requests
        self.has_head, self.num_ranks = head, config.tensor_parallel_size
        if head:
            self.head = Head(model, banned, self.max_requests, self.max_rows, config.logits_processors)
        self._batch = InputBatch(self.max_requests, budget.pages_per_request, self.page_size, model.sliding_window > 0)
        self._tables = torch.from_numpy(np.zeros(self._batch.tables.shape, np.int32)).to(self.device)
        row_bytes = 4 * buffer_length(self.max_rows, self.max_requests + 1)
        staged = 2 * row_bytes + PAGE_UPDATE_BYTES  # all the rows, and those that are read
        self._staging = StagingBuffer(self.device, staged)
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
        self.hidden = self._rows_buffer().zero_()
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

    def forward(self, scheduled: list[ScheduledRequest]) -> Tensor:
        """Runs the rows, and returns their hidden states, with any padding after them. The next forward reuses them.

        A row that no plan reads may hold anything.
        """
        padded = self.bucket(sum(rows.count for rows in scheduled), len(scheduled)) if self.graphs else None
        inserts = self._inserts(scheduled)
        packed = self._batch.pack(scheduled, padded, inserts)
        # A graph or a tape is for a fixed count of rows in every layer, so only larger forwards leave rows out.
        is_large = packed.rows > max(GRAPH_ROWS if self.graphs else TAPE_ROWS, self.rows_a_request * len(scheduled))
        if is_large and self.model.read_block:
            packed = self._with_read_rows(packed, scheduled)
        hidden = self.execute(packed)
        for number, insert in inserts:
            if insert.image and insert.end <= scheduled[number].end:
                insert.vectors = None  # its KV is final after this forward
        return _guide(hidden, scheduled) if packed.has_pairs else hidden

    def execute(self, packed: Packed) -> Tensor:
        """Runs packed rows. Under tensor parallelism, this is overridden to send them to the other ranks too."""
        return self._execute(packed)

    def execute_padding(self, rows: int) -> Tensor:
        """Runs so many rows of padding, which write no KV."""
        return self.execute(self._batch.pack([], self.bucket(rows, 1)))

    def run_padding(self, rows: int) -> Tensor:
        """Like `execute_padding`, but on this rank alone, and never from a graph."""
        return self._execute(self._batch.pack([], self.bucket(rows, 1)), eager=True)

    def padding_work(self, rows: int, requests: int) -> tuple[Hashable, Callable[[], None]]:
        """The key of a bucket's graph, and the function to capture. Until the next forward, it runs only padding."""
        packed = self._batch.pack([], (rows, requests))
        return self._graph_work(self._upload(packed)[0], packed)

    def with_other_ranks(self, call: Callable[..., object] | None) -> AbstractContextManager[None]:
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

    def _with_read_rows(self, packed: Packed, scheduled: list[ScheduledRequest]) -> Packed:
        """Adds which rows are read, if that saves any. They are padded to a bucket that the warm-up has met."""
        is_read = read_rows(scheduled, packed.rows, self.model.read_block)
        if is_read.all():
            return packed
        read = select(packed, is_read, self.bucket if self.graphs else None)
        return replace(packed, read=read) if read.rows < packed.rows else packed

    def _execute(self, packed: Packed, eager: bool = False) -> Tensor:
        buffer, read = self._upload(packed)
        if read:
            own = self._run(buffer, packed.rows, packed.requests, read)
            hidden = self.hidden if self.graphs else own.new_empty(packed.rows, own.shape[1])
            return hidden.index_copy_(0, read.numbers.long(), own)
        if not self.graphs:
            run = partial(self._run, buffer, packed.rows, packed.requests)
            return self.tapes.run((buffer.data_ptr(), packed.requests), packed.rows, run) if self.tapes else run()
        key, forward = self._graph_work(buffer, packed)
        if eager or packed.rows > GRAPH_ROWS:
            forward()
        else:
            self.graphs.run(key, forward)
        return self.hidden

    def _graph_work(self, buffer: Tensor, packed: Packed) -> tuple[Hashable, Callable[[], None]]:
        rows, requests = packed.rows, packed.requests

        def forward() -> None:
            self.hidden[:rows] = self._run(buffer, rows, requests)

        return ("forward", rows, requests), forward

    def _upload(self, packed: Packed) -> tuple[Tensor, ReadRows | None]:
        self._staging.clear()
        buffer, updates = self._staging.put(packed.buffer), self._staging.put(packed.page_updates)
        read = None
        if part := packed.read:
            numbers, _, batch = unpack(self._staging.put(part.buffer), part.rows, part.requests, self._tables)
            read = ReadRows(numbers, batch)
        self._staging.upload()
        if packed.page_updates.size:
            self._tables.view(-1)[updates[0]] = updates[1]
        if self._vectors is not None:
            self._vectors[: packed.rows].zero_()
            for row, values in packed.vectors:
                self._vectors[row : row + len(values)] = values
        return buffer, read

    def _run(self, buffer: Tensor, rows: int, requests: int, read: ReadRows | None = None) -> Tensor:
        ids, modes, batch = unpack(buffer, rows, requests, self._tables)
        side = None if self._vectors is None else SideInputs(modes, self._vectors[:rows])
        return self.model.run(ids, batch, self.caches, side, read)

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


def _guide(hidden: Tensor, scheduled: list[ScheduledRequest]) -> Tensor:
    """Applies classifier-free guidance in place. The head is linear, so c + w (c - u) can be taken before it."""
    ends = accumulate(rows.count for rows in scheduled)
    own = {rows.request: slice(end - rows.count, end) for rows, end in zip(scheduled, ends, strict=True)}
    for request, rows in own.items():
        if request.follows and request.partner:
            hidden[own[request.partner]].lerp_(hidden[rows], -request.plan.guidance)
    return hidden
