"""Masks the tokens that a grammar forbids at its frontier: the first position that it has not read yet."""

from functools import cached_property
from time import perf_counter, thread_time

import numpy as np
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.grammar.compiler import GrammarError
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.grammar.vocabulary import Mask, mask_bytes
from unmask.sampler.processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows

# llguidance's limits let an ambiguous grammar take a tenth of a second a mask, for which the whole batch waits.
MASK_SECONDS = 0.01  # what an answer's masks may take on average, for each 50,000 tokens of the vocabulary
MAX_OVERTIME = 0.25  # the seconds by which they may fall behind that


class GrammarMask(LogitsProcessor):
    """The host makes the masks while the device runs the forward, and sends them as bits."""

    order = 10

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -torch.inf).to(context.kernels.device, torch.float32)
        self._allowance = MASK_SECONDS * max(context.vocab_size / 50_000, 1)
        self._was_slow = False

    def start(self, request: SampleRequest) -> Constraint | None:
        return request.constraint

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        guided, rows = [], []
        for user in users:
            if user.state.guided and user.state.is_open:
                for row in np.flatnonzero(batch.positions[user.start : user.end] == user.state.frontier).tolist():
                    guided.append(user)
                    rows.append(user.start + row)
        if not guided:
            return lambda logits, chunk: None
        sent_masks, sent_rows = map(self.context.stage, (self._masks(guided, faults).view(np.int32), np.array(rows)))

        def apply(logits: Tensor, chunk: slice) -> None:
            first, last = np.searchsorted(rows, [chunk.start, chunk.stop])
            if first < last:
                self._apply(logits, sent_rows[first:last] - chunk.start, sent_masks[first:last])

        return apply

    def warm_up(self, logits: Tensor) -> None:
        rows = torch.arange(min(len(logits), self.context.max_requests), device=logits.device)
        self._apply(logits, rows, rows.new_full((len(rows), mask_bytes(logits.shape[1]) // 4), -1, dtype=torch.int32))

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _masks(self, users: list[RequestRows], faults: dict[str, str]) -> Mask:
        masks = np.empty((len(users), mask_bytes(self.context.vocab_size)), np.uint8)
        self._fill([user.state for user in users], masks.view(np.int32))
        for user, mask in zip(users, masks, strict=True):
            too_short = user.state.frontier < user.request.answer.start + (user.request.params.min_tokens or 0)
            try:
                user.state.parser.restrict(mask, too_short)
            except GrammarError as error:
                faults[user.request.id] = str(error)
            if user.state.overtime > MAX_OVERTIME:
                faults[user.request.id] = f"its grammar is too costly: a mask may take {self._allowance * 1e3:.0f} ms"
        return masks

    def _fill(self, constraints: list[Constraint], masks: NDArray[np.int32]) -> None:
        """Makes the masks in one call, so that the engine's thread gives up the GIL only once.

        If that call was slow, the next step times each mask alone. A mask that is over its allowance stays timed.
        """
        together = []
        for row, constraint in enumerate(constraints):
            if self._was_slow or constraint.overtime:
                started = thread_time()
                fill_next_token_bitmask(constraint.parser.matcher, masks, row)
                constraint.overtime = max(constraint.overtime + thread_time() - started - self._allowance, 0)
            else:
                together.append((constraint.parser.matcher, row))
        started = perf_counter()
        if together:
            fill_next_token_bitmask_par(self._executor, together, masks)
        self._was_slow = perf_counter() - started > self._allowance * (1 + len(together) / 16)

    def _apply(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        bias = self._bias_of_byte.index_select(0, masks.view(torch.uint8).flatten().int()).view(len(rows), -1)
        logits.index_add_(0, rows, bias[:, : logits.shape[1]])
