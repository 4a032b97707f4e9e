"""CUDA graphs over static buffers, and the sizes that steps are padded to so that a few graphs serve them all."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch


def row_bucket(rows: int, most: int) -> int:
    """Past 128 rows, padding adds at most a quarter, and past 1,024 an eighth."""
    octave = 1 << (rows - 1).bit_length()
    step = min(octave, 16) if rows <= 128 else 32 if rows <= 512 else max(128, octave // 16)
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
    """Every pair of rows and requests that a forward can be padded to."""
    powers = [4**n for n in reversed(range(max_requests.bit_length()))]
    pairs = ((rows, request_bucket(n, rows, max_requests)) for rows in row_buckets(max_rows) for n in powers)
    return list(dict.fromkeys(pairs))


class Graphs:
    """Work that reads and writes only static buffers, recorded once for each key.

    Without `capture`, as off a GPU, a replay calls the function that was recorded, so it is just as blind to new
    arguments as a graph is.
    """

    def __init__(self, device: torch.device, capture: bool) -> None:
        self.captures = 0
        self._replays: dict[Hashable, Callable[[], None]] = {}
        self._compiled: set[Hashable] = set()
        # PyTorch's own capture stream stays on whichever GPU the process first captured on.
        self._stream = torch.cuda.Stream(device) if capture else None
        self._pool = torch.cuda.graph_pool_handle() if capture else None

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        compiled = key in self._compiled
        self.record(key, work)
        if compiled:
            self._replays[key]()

    def record(self, key: Hashable, work: Callable[[], None]) -> None:
        """The first time, this also runs the work, to compile its kernels."""
        if key in self._replays:
            return
        self.captures += 1
        if key not in self._compiled:
            with self._on_capture_stream():
                work()
            self._compiled.add(key)
        self._replays[key] = self._capture(work) if self._stream else work

    def clear(self) -> None:
        """Frees the graphs' memory. Their kernels stay compiled."""
        self._replays.clear()
        if self._stream:
            self._pool = torch.cuda.graph_pool_handle()

    def _capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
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
