"""Bans that depend on the position: a stop token that comes too early, and those that a decoder asks for."""

from collections.abc import Iterator

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import Bans, RequestRows


class MinTokens(Bans):
    """Bans stop tokens at the answer's first `min_tokens` positions, in whatever order those are filled."""

    order = 40

    def start(self, request: SampleRequest) -> int | None:
        """The first position at which the answer may stop."""
        return request.answer.start + request.params.min_tokens if request.params.min_tokens else None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        constraint = user.request.constraint  # at its frontier `GrammarMask` decides, since only a stop may be left
        frontier = constraint.frontier if constraint and constraint.guided and constraint.is_open else None
        for proposal, position in enumerate(batch.positions[user.start : user.end].tolist(), user.start):
            if position < user.state and position != frontier:
                yield from ((proposal, token) for token in user.request.stop_ids)


class DecoderBans(Bans):
    """Applies the `banned` of a decoder's open block."""

    order = 50

    def start(self, request: SampleRequest) -> bool | None:
        blocks = request.sequence.plan.blocks if request.sequence else ()
        return any(block.banned is not None for block in blocks) or None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        if banned := batch.blocks[batch.block_of[user.start]].banned:
            proposals = {at: row for row, at in enumerate(batch.positions[user.start : user.end].tolist(), user.start)}
            yield from ((proposals[position], token) for position, token in banned if position in proposals)
