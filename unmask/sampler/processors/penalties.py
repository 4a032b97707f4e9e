"""The repetition, presence and frequency penalties, from counts of each request's tokens that stay on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest, int32
from unmask.sampler.processors.base import ChunkProcessor, RequestRows, TableProcessor, UserRows


@dataclass(slots=True, eq=False)
class _Counted:
    """Its row of the counts holds the request's tokens from `start` up to `end`."""

    start: int
    slot: int = -1
    end: int = 0


class _Penalty(TableProcessor):
    """Keeps each request's token counts. Tokens that may still change are taken out and counted again each step."""

    dtype = torch.int32
    _drafts = np.zeros(0, np.int64)  # the places in the table at which the last step counted such tokens

    def _tokens(self, request: SampleRequest, start: int, end: int) -> list[int]:
        """The tokens to count at these positions. `_places` drops the masks."""
        return request.tokens[start:end]

    def _plan_counts(self, users: list[RequestRows]) -> Callable[[], Tensor]:
        """Stages the step's updates. After the upload, calling the result gives the counts, with those applied."""
        own = np.array([user.request.slot for user in users])
        self.reserve(own.max() + 1)
        taken: list[int] = []
        finals, drafts = [], []
        for request, counted, _, _ in users:
            if counted.slot != request.slot or self.owners[request.slot] is not counted:
                self.owners[request.slot] = counted
                counted.slot, counted.end = request.slot, counted.start
                taken.append(request.slot)
            frozen = max(request.num_final_tokens, counted.end)
            finals.append(self._tokens(request, counted.end, frozen))
            drafts.append(self._tokens(request, frozen, len(request.tokens)))
            counted.end = frozen
        stale, self._drafts = self._drafts, self._places(own, drafts)
        new = np.concatenate([self._places(own, finals), self._drafts])
        return cache(partial(self._update, *map(self.context.stage, (stale, np.array(taken, np.int64), new))))

    def _places(self, slots: NDArray[np.int64], runs: list[list[int]]) -> NDArray[np.int64]:
        flat: list[int] = []
        for run in runs:
            flat += run
        tokens, rows = int32(flat), slots.repeat(list(map(len, runs)))
        return (rows * self.context.vocab_size + tokens)[tokens != self.context.mask_id]

    def _update(self, stale: Tensor, taken: Tensor, new: Tensor) -> Tensor:
        counts = self.table
        flat, one = counts.view(-1), counts.new_ones(1)
        flat.index_add_(0, stale, one.expand(len(stale)), alpha=-1)
        counts.index_fill_(0, taken, 0)
        flat.index_add_(0, new, one.expand(len(new)))
        return counts


class RepetitionPenalty(_Penalty):
    """Scales the logits of the tokens that are in the prompt or the answer."""

    order = 60

    def start(self, request: SampleRequest) -> _Counted | None:
        return None if request.params.repetition_penalty in (None, 1.0) else _Counted(request.thought_end or 0)

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        slots, factors = np.full(len(batch), -1, np.int32), np.ones(len(batch), np.float32)
        for request, _, start, end in users:
            slots[start:end], factors[start:end] = request.slot, request.params.repetition_penalty
        counts, penalize = self._plan_counts(users), self.context.kernels.penalize
        row_slots, row_factors = self.context.stage(slots), self.context.stage(factors)
        return lambda logits, chunk: penalize(logits, counts(), row_slots[chunk], row_factors[chunk])

    def warm_up(self, logits: Tensor) -> None:
        super().warm_up(logits)
        slots = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
        self.context.kernels.penalize(logits, self.table, slots, logits.new_ones(len(logits)))


class OutputPenalties(_Penalty):
    """The presence and frequency penalties. They count the tokens at the answer's other positions."""

    order = 70
    needs_capped_logits = True

    def start(self, request: SampleRequest) -> _Counted | None:
        params = request.params
        return _Counted(request.answer.start) if params.presence_penalty or params.frequency_penalty else None

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        rows, counts = UserRows(self.context, users), self._plan_counts(users)
        sizes = batch.per_request(lambda params: (params.presence_penalty or 0, params.frequency_penalty or 0))
        presence, frequency = self.context.stage(sizes[rows.proposals].astype(np.float32)).split(1, dim=1)
        held = np.full(len(batch), -1)  # the counted token that a position which is open to edits holds itself
        for proposal in rows.proposals[~batch.masked[rows.proposals]].tolist():
            request, position = batch.blocks[batch.block_of[proposal]].request, int(batch.positions[proposal])
            (held[proposal],) = self._tokens(request, position, position + 1) or [-1]
        held = held[rows.proposals, None]
        own_token, own_count = self.context.stage(held.clip(min=0)), self.context.stage(-(held >= 0).astype(np.float32))

        def penalize(logits: Tensor, chunk: slice) -> None:
            if here := rows.within(chunk):
                part = here.part
                seen = counts().index_select(0, rows.slots[part]).float()
                seen.scatter_add_(1, own_token[part], own_count[part])
                penalties = seen.sign().mul_(presence[part]).add_(seen.mul_(frequency[part]))
                logits.index_add_(0, here.rows, penalties, alpha=-1)

        return penalize

    def _tokens(self, request: SampleRequest, start: int, end: int) -> list[int]:
        """Leaves out stop tokens, since a model may fill the whole end of its answer with them."""
        if type(generated := request.generated) is range:
            tokens = request.tokens[start : min(end, generated.stop)]
        else:
            tokens = [request.tokens[position] for position in generated if start <= position < end]
        return [token for token in tokens if token not in request.stop_ids]
