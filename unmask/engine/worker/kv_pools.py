"""Divides memory between the pages of the full-attention layers and those of the sliding-window layers."""

from dataclasses import dataclass

from unmask.config.engine import EngineConfig
from unmask.errors import ParameterError
from unmask.models.base import Model

MAX_TABLE_ENTRIES = 2**28  # in the page tables of all running requests, which int32 must index


@dataclass(frozen=True, slots=True)
class PoolSizes:
    full: int
    sliding: int


class KVBudget:
    """What a model's KV costs under an engine's limits."""

    def __init__(self, model: Model, config: EngineConfig, device_type: str) -> None:
        self.max_rows = config.max_num_batched_tokens or (4096 if device_type == "cpu" else 16384)
        self._page_size, self._window = config.page_size, model.sliding_window
        self.pages_per_request = self._pages_for(model.context)
        self.max_requests = min(config.max_num_seqs, max(1, MAX_TABLE_ENTRIES // self.pages_per_request))
        per_value = 2 * model.kernels.kv_dtype.itemsize * config.page_size
        layers = list(zip(model.kv_shapes, model.kv_windows, strict=True))
        self._full_bytes = per_value * sum(heads * size for (heads, size), window in layers if not window)
        self._sliding_bytes = per_value * sum(heads * size for (heads, size), window in layers if window)

    def nbytes(self, sizes: PoolSizes) -> int:
        return sizes.full * self._full_bytes + sizes.sliding * self._sliding_bytes

    def fixed(self, num_pages: int) -> PoolSizes:
        """The sizes for a given `num_pages`. The sliding pool gets as many pages as the running requests can use."""
        in_windows = self.max_requests * (self._pages_for(self._window) + 1) + self._least_sliding
        return PoolSizes(num_pages, min(num_pages, in_windows) if self._window else 0)

    def require(self, num_pages: int, free: int) -> PoolSizes:
        if (needed := self.nbytes(self.fixed(num_pages))) > free:
            message = f"num_pages={num_pages} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free"
            raise ParameterError("num_pages", message)
        return self.fixed(num_pages)

    def filling(self, memory: int) -> PoolSizes:
        """The sizes that fill `memory` bytes.

        Long requests need mostly full pages, and short ones as many of each kind, so each pool gets half. The sliding
        pool gets more if one request needs that, or if the other could not use its half.
        """
        most, equal = self.max_requests * self.pages_per_request, memory // self.nbytes(PoolSizes(1, 1))
        if not self._window:
            return PoolSizes(min(equal, most), 0)
        sliding = min(equal, max(self._least_sliding, memory // 2 // self._sliding_bytes))
        full = min(most, (memory - sliding * self._sliding_bytes) // self._full_bytes) if self._full_bytes else most
        sliding = min(full, (memory - full * self._full_bytes) // self._sliding_bytes)
        return PoolSizes(full if sliding >= self._least_sliding else sliding, sliding)

    @property
    def _least_sliding(self) -> int:
        """The sliding pages that one request may need: for a forward's rows, and the window or image before them."""
        return self._pages_for(self.max_rows + max(self._window, self.max_rows)) + 1

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
