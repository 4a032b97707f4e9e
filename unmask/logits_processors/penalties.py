"""The repetition penalty, from counts of each request's tokens that stay on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.logits_processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows
from unmask.sampler.batch import SampleBatch, SampleRequest, int32

RESERVED_SLOTS = 1024  # on a GPU, counts for up to so many requests are set aside at the start


@dataclass(slots=True, eq=False)
class _Counted:
    """Its row of the counts holds the request's tokens up to `end`."""

    slot: int = -1
    end: int = 0


class RepetitionPenalty(LogitsProcessor):
    """A final token is counted once. Drafts may change, so each step takes back the last step's and adds its own."""

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._counts = torch.zeros(0, context.vocab_size, dtype=torch.int32, device=context.kernels.device)
        self._owners: dict[int, _Counted] = {}
        self._drafts = np.zeros(0, np.int64)  # places in the counts

    def start(self, request: SampleRequest) -> _Counted | None:
        return None if request.params.repetition_penalty in (None, 1.0) else _Counted()

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        slots, factors = np.full(len(batch), -1, np.int32), np.ones(len(batch), np.float32)
        taken: list[int] = []
        finals, drafts = [], []
        for request, counted, start, end in users:
            if counted.slot != request.slot or self._owners[request.slot] is not counted:
                self._owners[request.slot] = counted
                counted.slot, counted.end = request.slot, request.penalty_start
                taken.append(request.slot)
            frozen = max(request.num_final_tokens, counted.end)
            finals.append(request.tokens[counted.end : frozen])
            drafts.append(request.tokens[frozen:])
            counted.end = frozen
            slots[start:end], factors[start:end] = request.slot, request.params.repetition_penalty
        own = np.array([user.request.slot for user in users])
        self._reserve(own.max() + 1)
        stale, self._drafts = self._drafts, self._places(own, drafts)
        new = np.concatenate([self._places(own, finals), self._drafts])
        updates = list(map(self.context.stage, (stale, np.array(taken, np.int64), new)))
        row_slots, row_factors = self.context.stage(slots), self.context.stage(factors)

        def penalize(logits: Tensor, chunk: slice) -> None:
            if updates:  # at the first chunk, by when the step's arrays are on the device
                self._update(*updates)
                updates.clear()
            self.context.kernels.penalize(logits, self._counts, row_slots[chunk], row_factors[chunk])

        return penalize

    def warm_up(self, logits: Tensor) -> None:
        self._reserve(min(self.context.max_requests, RESERVED_SLOTS))
        slots = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
        self.context.kernels.penalize(logits, self._counts, slots, logits.new_ones(len(logits)))

    def _places(self, slots: NDArray[np.int64], runs: list[list[int]]) -> NDArray[np.int64]:
        flat: list[int] = []
        for run in runs:
            flat += run
        tokens, rows = int32(flat), slots.repeat(list(map(len, runs)))
        return (rows * self.context.vocab_size + tokens)[tokens != self.context.mask_id]

    def _update(self, stale: Tensor, taken: Tensor, new: Tensor) -> None:
        flat, one = self._counts.view(-1), self._counts.new_ones(1)
        flat.index_add_(0, stale, one.expand(len(stale)), alpha=-1)
        self._counts.index_fill_(0, taken, 0)
        flat.index_add_(0, new, one.expand(len(new)))

    def _reserve(self, slots: int) -> None:
        if slots > len(self._counts):
            more = min(max(slots, 2 * len(self._counts)), self.context.max_requests) - len(self._counts)
            self._counts = torch.cat([self._counts, self._counts.new_zeros(more, self.context.vocab_size)])
