"""Owns all that lives on the device: the model, its KV pages and the vocabulary head."""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from unmask.decoders.base import Decoder
from unmask.decoders.inserts import Insert
from unmask.engine.config import EngineConfig
from unmask.engine.worker.graphs import Graphs, forward_buckets, request_bucket, row_bucket
from unmask.engine.worker.head import Head
from unmask.engine.worker.kv_pools import KVBudget, PoolSizes
from unmask.engine.worker.packing import InputBatch, Packed, buffer_length, unpack
from unmask.errors import ModelError
from unmask.kernels.cpu import CpuKernels
from unmask.kernels.cpu.tapes import Tapes
from unmask.kernels.interface import KVCache
from unmask.kernels.memory import free_memory
from unmask.kernels.staging import StagingBuffer
from unmask.models.base import Model, SideInputs
from unmask.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)

CPU_POOL_SHARE = 0.25  # of free memory, which a CPU shares with everything else
PAGE_UPDATE_BYTES = 2**20  # staged beside a forward's rows


class Runner:
    failure: str | None = None  # why no forward can run any more
    graphs: Graphs | None = None
    tapes: Tapes | None = None

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        banned: int,
        min_across_ranks: Callable[[int], int] = int,
        head: bool = True,
    ) -> None:
        """A tensor-parallel rank other than the first runs no `head`. All ranks hold the pool that the smallest can."""
        self.model, self.kernels, self.device = model, model.kernels, model.kernels.device
        self.page_size = config.page_size
        self._budget = budget = KVBudget(model, config, self.device.type)
        self.max_rows, self.max_requests = budget.max_rows, budget.max_requests
        self._runs_head = head
        if head:
            self.head = Head(model, banned, self.max_requests, self.max_rows, config.logits_processors)
        self._batch = InputBatch(self.max_requests, budget.pages_per_request, self.page_size, model.sliding_window > 0)
        self._tables = torch.from_numpy(np.zeros(self._batch.tables.shape, np.int32)).to(self.device)
        staged = 4 * buffer_length(self.max_rows, self.max_requests + 1) + PAGE_UPDATE_BYTES
        self._staging = StagingBuffer(self.device, staged)
        self._vectors = self._rows_buffer() if model.takes_side_inputs else None
        if isinstance(self.kernels, CpuKernels) and not config.enforce_eager and config.tensor_parallel_size == 1:
            self.tapes = Tapes(self.kernels)  # they would not see a collective
        if self.device.type == "cuda":
            if self.kernels.name == "triton":  # the reference reads its metadata on the host
                self.use_static_buffers(capture=not config.enforce_eager)
            self._use_pages(PoolSizes(1, 1))
            self.profile_run()
        sizes = self._pool_sizes(config, min_across_ranks)
        self.num_pages, self.num_sliding_pages = sizes.full, sizes.sliding
        self._use_pages(sizes)
        if self.graphs:
            self.warm_up("Capturing graphs")

    def use_static_buffers(self, capture: bool = False) -> None:
        """From now on every step is padded to a bucket, so that a warm-up can meet all its shapes."""
        self._hidden = self._rows_buffer().zero_()
        self.graphs = Graphs(self.device, capture)
        if self._runs_head:
            self.head.graphs = self.graphs

    @torch.inference_mode()
    def warm_up(self, description: str = "Warming up") -> None:
        """Compiles every kernel variant and records every graph that a step can need."""
        assert self.graphs
        work = [partial(self._record_forward, bucket) for bucket in forward_buckets(self.max_rows, self.max_requests)]
        if self._runs_head:
            work += [partial(self.graphs.record, *graph) for graph in self.head.graph_work(self._hidden, self.max_rows)]
        for record in track(work, description, console=Console(stderr=True), disable=not self._runs_head):
            record()

    @torch.inference_mode()
    def profile_run(self) -> None:
        """Runs the costliest work on padding. PyTorch keeps the memory that it took, so what is free is the pool's."""
        try:
            if self.graphs:
                self.warm_up("Compiling kernels")
                torch.cuda.empty_cache()  # a forward now runs only in the graphs' own memory
            hidden = self._execute(self._batch.pack([], self._bucket(self.max_rows, 1)))
            if self._runs_head:
                self.head.profile_run(hidden)
                if self.model.vision:
                    self.model.vision.embed(self.model.vision.largest())
        except torch.OutOfMemoryError as error:
            message = f"a step of {self.max_rows} rows does not fit beside the weights; lower max_num_batched_tokens"
            raise ModelError(message) from error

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
        """The hidden states of the rows, in order, and maybe padding after them. They last until the next forward."""
        padded = self._bucket(sum(rows.end - rows.start for rows in scheduled), len(scheduled)) if self.graphs else None
        inserts = self._inserts(scheduled)
        hidden = self.execute(self._batch.pack(scheduled, padded, inserts))
        for number, insert in inserts:
            if insert.image and insert.end <= scheduled[number].end:
                insert.vectors = None  # its KV is final after this forward
        guided = False
        for rows in scheduled:
            decoder = cast(Decoder, rows.request.plan)
            decoder.request.slot, decoder.request.num_final_tokens = rows.request.slot, decoder.shareable
            guided |= rows.request.follows
        return _guide(hidden, scheduled) if guided else hidden

    def execute(self, packed: Packed) -> Tensor:
        """Every input of a step's forward passes through here."""
        return self._execute(packed)

    def execute_padding(self, rows: int) -> Tensor:
        """A forward that writes no KV."""
        return self.execute(self._batch.pack([], self._bucket(rows, 1)))

    def check(self) -> None:
        """Raises if the results that have just come from the device cannot be trusted."""

    def close(self) -> None:
        """Ends any helper processes."""

    def _bucket(self, rows: int, requests: int) -> tuple[int, int]:
        rows = row_bucket(rows, self.max_rows)
        return rows, request_bucket(requests, rows, self.max_requests)

    def _execute(self, packed: Packed) -> Tensor:
        buffer = self._upload(packed)
        if not self.graphs:
            run = partial(self._run, buffer, packed.rows, packed.requests)
            return self.tapes.run((buffer.data_ptr(), packed.requests), packed.rows, run) if self.tapes else run()
        self.graphs.run(*self._graph_work(buffer, packed))
        return self._hidden

    def _record_forward(self, bucket: tuple[int, int]) -> None:
        assert self.graphs
        packed = self._batch.pack([], bucket)
        self.graphs.record(*self._graph_work(self._upload(packed), packed))

    def _graph_work(self, buffer: Tensor, packed: Packed) -> tuple[Hashable, Callable[[], None]]:
        rows, requests = packed.rows, packed.requests

        def forward() -> None:
            self._hidden[:rows] = self._run(buffer, rows, requests)

        return ("forward", rows, requests), forward

    def _upload(self, packed: Packed) -> Tensor:
        self._staging.clear()
        buffer, updates = self._staging.put(packed.buffer), self._staging.put(packed.page_updates)
        self._staging.upload()
        if packed.page_updates.size:
            self._tables.view(-1)[updates[0]] = updates[1]
        if self._vectors is not None:
            self._vectors[: packed.rows].zero_()
            for row, values in packed.vectors:
                self._vectors[row : row + len(values)] = values
        return buffer

    def _run(self, buffer: Tensor, rows: int, requests: int) -> Tensor:
        ids, modes, batch = unpack(buffer, rows, requests, self._tables)
        side = None if self._vectors is None else SideInputs(modes, self._vectors[:rows])
        return self.model.run(ids, batch, self.caches, side)

    def _inserts(self, scheduled: list[ScheduledRequest]) -> list[tuple[int, Insert]]:
        """Those that have rows in this forward, each with its request's number."""
        return [
            (number, insert)
            for number, rows in enumerate(scheduled if self.model.takes_side_inputs else ())
            for insert in cast(Decoder, rows.request.plan).inserts
            if insert.start < rows.end and insert.end > rows.start
        ]

    def _rows_buffer(self) -> Tensor:
        return torch.empty(self.max_rows, self.model.hidden_size, dtype=self.kernels.dtype, device=self.device)

    def _use_pages(self, sizes: PoolSizes) -> None:
        if self.graphs:  # they hold the old pages' addresses
            self.graphs.clear()
        self.caches: list[KVCache] = [
            self.kernels.new_kv_cache(sizes.sliding if window else sizes.full, self.page_size, *shape)
            for shape, window in zip(self.model.kv_shapes, self.model.kv_windows, strict=True)
        ]

    def _pool_sizes(self, config: EngineConfig, min_across_ranks: Callable[[int], int]) -> PoolSizes:
        if config.num_pages:
            return self._budget.require(config.num_pages, min_across_ranks(free_memory(self.device)))
        free = min_across_ranks(free_memory(self.device, config.gpu_memory_utilization))
        sizes = self._budget.filling(max(0, int(free * (CPU_POOL_SHARE if self.device.type == "cpu" else 1))))
        if sizes.full < 1:
            raise ModelError("no memory is left for KV; raise gpu_memory_utilization or lower max_num_batched_tokens")
        return sizes


def _guide(hidden: Tensor, scheduled: list[ScheduledRequest]) -> Tensor:
    """Classifier-free guidance, in place. The head is linear, so c + w (c - u) is taken before it."""
    ends = accumulate(rows.end - rows.start for rows in scheduled)
    own = {rows.request: slice(end - rows.end + rows.start, end) for rows, end in zip(scheduled, ends, strict=True)}
    for request, rows in own.items():
        if request.follows and request.partner:
            scale = cast(Decoder, request.plan).request.params.cfg_scale or 0.0
            hidden[own[request.partner]].lerp_(hidden[rows], -scale)
    return hidden
