"""CUDA graphs over static buffers, and the sizes that steps are padded to so that a few graphs serve them all."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from unmask.heap import no_collection

# A larger forward keeps the GPU busy for longer than Python takes to launch it, so a graph would gain it nothing.
GRAPH_ROWS = 2048


def row_bucket(rows: int, most: int) -> int:
    """The rows that a forward is padded to. Past 128 that adds at most a quarter, and past 1,024 an eighth."""
    step = min(1 << (rows - 1).bit_length(), 16) if rows <= 128 else 32 if rows <= 512 else 128
    return min(rows + -rows % step, most)


def request_bucket(requests: int, rows: int, most: int) -> int:
    """A power of 4. Attention picks its tiles by the rows per request, and from 512 on it picks the same ones."""
    wanted = max(requests, rows // 512)
    return min(4 ** (((wanted - 1).bit_length() + 1) // 2), rows, most)


def row_buckets(most: int) -> list[int]:
    """Largest first, so that the smaller graphs fit in the memory of the larger."""
    buckets = [1]
    while buckets[-1] < most:
        buckets.append(row_bucket(buckets[-1] + 1, most))
    return buckets[::-1]


def forward_buckets(max_rows: int, max_requests: int) -> list[tuple[int, int]]:
    """The pairs of rows and requests that stand for every forward, largest first.

    Up to GRAPH_ROWS, these are all that a forward can be padded to. Past that they are the powers of two, between which
    no kernel has another variant.
    """
    sizes = [rows for rows in row_buckets(max_rows) if rows <= GRAPH_ROWS or rows == max_rows or rows.bit_count() == 1]
    powers = [4**n for n in reversed(range(max_requests.bit_length()))]
    return list(dict.fromkeys((rows, request_bucket(n, rows, max_requests)) for rows in sizes for n in powers))


class Graphs:
    """Work that reads and writes only static buffers, recorded once for each key.

    Without `capture`, as off a GPU, a replay calls the function that was recorded, so it is just as blind to new
    arguments as a graph is.
    """

    def __init__(self, device: torch.device, capture: bool) -> None:
        self._replays: dict[Hashable, Callable[[], None]] = {}
        # PyTorch's own capture stream stays on whichever GPU the process first captured on.
        self._stream = torch.cuda.Stream(device) if capture else None
        self._pool = torch.cuda.graph_pool_handle() if capture else None

    @property
    def captures(self) -> int:
        return len(self._replays)

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Replays the key's graph. If it has none yet, this runs the work and records it."""
        if key in self._replays:
            self._replays[key]()
        else:
            self.record(key, work)

    def record(self, key: Hashable, work: Callable[[], None]) -> None:
        """Records the work, unless the key has a graph. It runs once first, since a capture cannot load kernels."""
        if key not in self._replays:
            with self._on_capture_stream():
                work()
            self._replays[key] = self._capture(work) if self._stream else work

    def clear(self) -> None:
        """Frees the graphs' memory."""
        self._replays.clear()
        if self._stream:
            self._pool = torch.cuda.graph_pool_handle()

    def _capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Collecting a dropped engine destroys its graphs, and that breaks a capture in progress.
        with no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        """cuBLAS makes a workspace for each stream at its first use, which must not happen inside a capture."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
