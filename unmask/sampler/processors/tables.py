"""What the built-in processors share to serve all their users at once: rows by slot, and rows by proposal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.sampler.processors.base import ProcessorContext, RequestRows

RESERVED_SLOTS = 1024  # on a GPU, a table has rows for up to so many requests before the KV pool is sized


class SlotTable:
    """A row as wide as the vocabulary for each slot, on the device. It grows as slots use it."""

    def __init__(self, context: ProcessorContext, dtype: torch.dtype) -> None:
        self.rows = torch.zeros(0, context.vocab_size, dtype=dtype, device=context.kernels.device)
        self._max_slots = context.max_requests

    def reserve(self, slots: int = RESERVED_SLOTS) -> None:
        if min(slots, self._max_slots) > len(self.rows):
            more = min(max(slots, 2 * len(self.rows)), self._max_slots) - len(self.rows)
            self.rows = torch.cat([self.rows, self.rows.new_zeros(more, self.rows.shape[1])])


class ChunkRows(NamedTuple):
    part: slice  # of the users' proposals
    rows: Tensor  # their rows in the chunk


class UserRows:
    """The proposals of a processor's users, staged, so that it reads and writes no other request's logits."""

    def __init__(self, context: ProcessorContext, users: list[RequestRows]) -> None:
        self._users, self._stage = users, context.stage
        starts, ends = np.array([(user.start, user.end) for user in users]).T
        self._counts = ends - starts
        self.proposals = np.arange(self._counts.sum()) + (ends - self._counts.cumsum()).repeat(self._counts)
        self._sent = context.stage(self.proposals)
        self.slots = context.stage(np.array([user.request.slot for user in users]).repeat(self._counts))

    def per_request(self, value: Callable[[SamplingParams], float | None]) -> Tensor:
        """A float32 column, with a value of its request's settings for each of the proposals."""
        values = np.array([value(user.request.params) or 0 for user in self._users], np.float32)
        return self._stage(values.repeat(self._counts)[:, None])

    def within(self, chunk: slice) -> ChunkRows | None:
        first, last = self.proposals.searchsorted([chunk.start, chunk.stop]).tolist()
        return ChunkRows(slice(first, last), self._sent[first:last] - chunk.start) if first < last else None
