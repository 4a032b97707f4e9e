"""Forwards on static buffers, replayed as CUDA graphs. Off a GPU the replay is a plain call, which tests can run."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from unmask.engine.worker.packing import ROW_FIELDS, Packed
from unmask.kernels.interface import AttentionBatch
from unmask.models.base import SideInputs

# Past the last, a forward takes long enough to hide its kernel launches.
BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 1025, 128))


class StaticForward:
    """One graph per bucket of rows and of requests, captured when it is first used."""

    def __init__(
        self,
        forward: Callable[[Tensor, AttentionBatch, SideInputs | None], Tensor],
        hidden: Tensor,
        max_requests: int,
        max_pages: int,
        vectors: Tensor | None = None,
    ) -> None:
        """`hidden` is the output buffer, [BUCKETS[-1], hidden], and `vectors` a like one for side inputs.

        `max_pages` bounds all page tables together.
        """
        self._forward = forward
        self._hidden = hidden
        self._vectors = vectors
        self._max_requests = max_requests
        size = ROW_FIELDS * BUCKETS[-1] + 2 * max_requests + 3 + max_pages
        self._inputs = torch.zeros(size, dtype=torch.int32, device=hidden.device)
        self._replays: dict[tuple[int, int], Callable[[], None]] = {}
        self._pool = torch.cuda.graph_pool_handle() if hidden.is_cuda else None
        # PyTorch's own capture stream stays on whichever GPU the process first captured on.
        self._stream = torch.cuda.Stream(hidden.device) if hidden.is_cuda else None

    def padding(self, rows: int, requests: int) -> tuple[int, int] | None:
        """The rows and requests to pack for, or None if no bucket is large enough.

        Requests have buckets too, since attention picks its tiles by the rows per request. One more owns the padding.
        """
        if rows > BUCKETS[-1]:
            return None
        bucket = BUCKETS[bisect_left(BUCKETS, rows)]
        return bucket, min(1 << (requests - 1).bit_length(), self._max_requests) + 1

    def __call__(self, packed: Packed) -> Tensor:
        """The result is valid until the next call."""
        self._inputs[: len(packed.buffer)].copy_(torch.from_numpy(packed.buffer), non_blocking=True)
        side = packed.side_inputs(self._inputs, self._vectors)
        if (bucket := (packed.rows, packed.requests)) not in self._replays:
            self._replays[bucket] = self._capture(*packed.views(self._inputs), side)
        self._replays[bucket]()
        return self._hidden[: packed.rows]

    def _capture(self, ids: Tensor, batch: AttentionBatch, side: SideInputs | None) -> Callable[[], None]:
        def run() -> None:
            self._hidden[: len(ids)].copy_(self._forward(ids, batch, side))

        if not self._hidden.is_cuda:
            return run
        run()  # compiles the kernels. Running a step twice is harmless: it writes the same KV to the same slots
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dropped engine destroys its graphs, and that breaks a capture in progress."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
