"""A grammar's mask, on the one row of each guided answer that predicts its frontier."""

from functools import cached_property

import numpy as np
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from unmask.grammars.compiler import GrammarError
from unmask.grammars.constraint import Constraint
from unmask.grammars.vocabulary import Mask, mask_bytes
from unmask.logits_processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows
from unmask.sampler.batch import SampleBatch, SampleRequest


class GrammarMask(LogitsProcessor):
    """The host makes the masks while the device runs the forward, and sends them as bits."""

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
        self._bias_of_byte = torch.where(bits == 1, 0.0, -torch.inf).to(context.kernels.device, torch.float32)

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
        """One call makes them all, so the engine's thread gives up the GIL once."""
        masks = np.empty((len(users), mask_bytes(self.context.vocab_size)), np.uint8)
        matchers = [(user.state.parser.matcher, number) for number, user in enumerate(users)]
        fill_next_token_bitmask_par(self._executor, matchers, masks.view(np.int32))
        for user, mask in zip(users, masks, strict=True):
            too_short = user.state.frontier < user.request.answer.start + (user.request.params.min_tokens or 0)
            try:
                user.state.parser.restrict(mask, too_short)
            except GrammarError as error:
                faults[user.request.id] = str(error)
        return masks

    def _apply(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        bias = self._bias_of_byte.index_select(0, masks.view(torch.uint8).flatten().int()).view(len(rows), -1)
        logits.index_add_(0, rows, bias[:, : logits.shape[1]])
