"""What a request adds to the logits of all its positions: its biases, and -inf for the tokens that it never takes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import ChunkProcessor, RequestRows, TableProcessor, UserRows


class TokenBias(TableProcessor):
    """`logit_bias`, `allowed_token_ids`, and the `bad_words` of one token. They go to the device once."""

    order = 20
    needs_capped_logits = True
    dtype = torch.float32

    def start(self, request: SampleRequest) -> bool | None:
        params, words = request.params, request.bad_words
        return True if params.logit_bias or params.allowed_token_ids or (words and words.single_tokens) else None

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        new = [user.request for user in users if self.owners.get(user.request.slot) is not user.request.params]
        rows, stage = UserRows(self.context, users), self.context.stage
        updates: list[Tensor] = []
        if new:
            slots = np.array([request.slot for request in new])
            self.reserve(slots.max() + 1)
            others = np.array([-np.inf if request.params.allowed_token_ids else 0 for request in new], np.float32)
            places, values = map(np.concatenate, zip(*map(self._entries, new), strict=True))
            updates += map(stage, (slots, others, places, values))

        def add(logits: Tensor, chunk: slice) -> None:
            if updates:  # at the first chunk, by when the step's arrays are on the device
                self._write(*updates)
                self.owners.update((request.slot, request.params) for request in new)
                updates.clear()
            if here := rows.within(chunk):
                logits.index_add_(0, here.rows, self.table.index_select(0, rows.slots[here.part]))

        return add

    def _entries(self, request: SampleRequest) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The places in the table that differ from the rest of the request's row, and their values."""
        params = request.params
        entries = dict.fromkeys(params.allowed_token_ids or (), 0.0)
        if entries and request.constraint:  # An answer under a grammar has to be able to end.
            entries |= dict.fromkeys(request.stop_ids, 0.0)
        entries |= {
            t: bias for t, bias in (params.logit_bias or {}).items() if t in entries or not params.allowed_token_ids
        }
        entries |= dict.fromkeys(request.bad_words.single_tokens if request.bad_words else (), -np.inf)
        places = np.fromiter(entries, np.int64) + request.slot * self.context.vocab_size
        return places, np.fromiter(entries.values(), np.float32)

    def _write(self, slots: Tensor, others: Tensor, places: Tensor, values: Tensor) -> None:
        self.table.index_copy_(0, slots, others[:, None].expand(-1, self.table.shape[1]))
        self.table.view(-1).index_copy_(0, places, values)
