"""Owns all that lives on the device: the model, its KV pages and the vocabulary head."""

import logging
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from unmask.decoders.base import Decoder
from unmask.decoders.inserts import Insert
from unmask.engine.config import EngineConfig
from unmask.engine.worker.graphs import BUCKETS, StaticForward
from unmask.engine.worker.packing import Packed, pack
from unmask.errors import ModelError, ParameterError
from unmask.kernels.check import require_sound
from unmask.kernels.interface import AttentionBatch, KVCache, SamplingMetadata
from unmask.kernels.memory import free_memory
from unmask.models.base import Model, SideInputs
from unmask.sampler.head import Head
from unmask.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)

CPU_POOL_SHARE = 0.25  # of free memory, which a CPU shares with everything else


class Runner:
    failure: str | None = None  # why no forward can run any more

    def __init__(
        self, model: Model, config: EngineConfig, banned: int, min_across_ranks: Callable[[int], int] = int
    ) -> None:
        """`min_across_ranks` turns this process's pool size into the one that all tensor-parallel ranks can hold."""
        self.model = model
        self.kernels = model.kernels
        self.device = model.kernels.device
        self.page_size = config.page_size
        self.max_rows = config.max_num_batched_tokens or (4096 if self.device.type == "cpu" else 16384)
        self.head = Head(self.kernels, model, banned)
        self._max_requests = config.max_num_seqs
        self._pages_per_request = -(-model.context // config.page_size)
        self.static: StaticForward | None = None
        if self.device.type == "cuda":
            require_sound(self.kernels)
            self.profile_run()
        self.num_pages = min_across_ranks(self._pool_size(config))
        self.caches = self._new_caches(self.num_pages)
        if self.device.type == "cuda" and self.kernels.name == "triton" and not config.enforce_eager:
            self.use_static_buffers()

    def use_static_buffers(self) -> None:
        hidden = torch.empty(BUCKETS[-1], self.model.hidden_size, dtype=self.kernels.dtype, device=self.device)
        pages = self._max_requests * self._pages_per_request
        self.static = StaticForward(self._run, hidden, self._max_requests, pages, self._vector_room(BUCKETS[-1]))

    def embed_images(self, windows: list[ScheduledRequest]) -> dict[str, str]:
        """Runs the vision tower on these windows' images. Returns the reason for each request that has to end."""
        faults: dict[str, str] = {}
        if self.model.vision is None:
            return faults
        for number, insert in self._inserts(windows):
            if insert.image and insert.vectors is None:
                try:
                    insert.vectors = self.model.vision.embed(insert.image)
                except Exception as error:  # out of memory, say, which must not take other requests down
                    logger.exception("The vision tower failed on request %s", windows[number].request.id)
                    faults[windows[number].request.id] = f"the vision tower raised {error!r}"
        return faults

    def forward(self, windows: list[ScheduledRequest]) -> Tensor:
        """The hidden states of the windows' rows, in order, and maybe of some padding after them."""
        padded = self.static.padding(sum(w.end - w.start for w in windows), len(windows)) if self.static else None
        inserts = self._inserts(windows)
        packed = pack(windows, self.page_size, padded, inserts)
        for number, insert in inserts:
            if insert.image and insert.end <= windows[number].end:
                insert.vectors = None  # its KV is final after this forward
        return self.execute(packed)

    def execute(self, packed: Packed) -> Tensor:
        """Every input of every forward passes through here."""
        return self.static(packed) if self.static and packed.padded else self._eager(packed)

    def close(self) -> None:
        """Ends any helper processes."""

    @torch.inference_mode()
    def profile_run(self) -> None:
        """Runs the largest step on padding. PyTorch keeps the memory that it took, so what stays free is the pool's."""
        try:
            self._largest_step()
        except torch.OutOfMemoryError as error:
            message = f"a step of {self.max_rows} rows does not fit beside the weights; lower max_num_batched_tokens"
            raise ModelError(message) from error

    def _largest_step(self) -> None:
        caches = self._new_caches(1)
        packed = pack([], self.page_size, (self.max_rows, 1))
        buffer = torch.from_numpy(np.append(packed.buffer, np.int32(0))).to(self.device)  # a page table of one page
        side = packed.side_inputs(buffer, self._vector_room(packed.rows))
        hidden = self.model.run(*packed.views(buffer), caches, side)
        logits = torch.zeros(self.head.chunk_rows, self.model.vocab_size, dtype=torch.float32, device=self.device)
        half = torch.full((len(logits),), 0.5, device=hidden.device)
        self.kernels.logit_floor(logits, SamplingMetadata(half, half), half * 0, half)

    def _eager(self, packed: Packed) -> Tensor:
        buffer = torch.from_numpy(packed.buffer).to(self.device, non_blocking=True)
        return self._run(*packed.views(buffer), packed.side_inputs(buffer, self._vector_room(packed.rows)))

    def _run(self, ids: Tensor, batch: AttentionBatch, side: SideInputs | None) -> Tensor:
        return self.model.run(ids, batch, self.caches, side)

    def _inserts(self, windows: list[ScheduledRequest]) -> list[tuple[int, Insert]]:
        """Those that have rows in this forward, each with its window's number."""
        return [
            (number, insert)
            for number, window in enumerate(windows if self.model.takes_side_inputs else ())
            for insert in cast(Decoder, window.request.plan).inserts
            if insert.start < window.end and insert.end > window.start
        ]

    def _vector_room(self, rows: int) -> Tensor | None:
        if not self.model.takes_side_inputs:
            return None
        return torch.empty(rows, self.model.hidden_size, dtype=self.kernels.dtype, device=self.device)

    def _new_caches(self, pages: int) -> list[KVCache]:
        return [self.kernels.new_kv_cache(pages, self.page_size, *shape) for shape in self.model.kv_shapes]

    def _pool_size(self, config: EngineConfig) -> int:
        per_token = 2 * self.kernels.dtype.itemsize * sum(heads * size for heads, size in self.model.kv_shapes)
        page_bytes = per_token * self.page_size
        if config.num_pages:
            if (needed := config.num_pages * page_bytes) > (free := free_memory(self.device)):
                message = f"num_pages={config.num_pages} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
                raise ParameterError("num_pages", message)
            return config.num_pages
        free = free_memory(self.device, config.gpu_memory_utilization)
        pages = int(free * (CPU_POOL_SHARE if self.device.type == "cpu" else 1)) // page_bytes
        if pages < 1:
            raise ModelError("no memory is left for KV; raise gpu_memory_utilization or lower max_num_batched_tokens")
        return min(pages, self._max_requests * self._pages_per_request)
