"""Bans that depend on the position: a stop token too early, and the token that would complete a bad word."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from unmask.sampler.bad_words import BadWords
from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import ChunkProcessor, LogitsProcessor, RequestRows


class _Bans(LogitsProcessor):
    """The host finds the few banned logits of the step, and one launch a chunk sets them."""

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        """Pairs of one of the user's proposals and a token that it must not be."""
        raise NotImplementedError

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        width = self.context.vocab_size
        found = (proposal * width + token for user in users for proposal, token in self.bans(batch, user))
        places = np.sort(np.fromiter(found, np.int64))
        sent = self.context.stage(places)

        def ban(logits: Tensor, chunk: slice) -> None:
            first, last = places.searchsorted([chunk.start * width, chunk.stop * width])
            if first < last:
                logits.view(-1).index_fill_(0, sent[first:last] - chunk.start * width, -torch.inf)

        return ban


class MinTokens(_Bans):
    """It goes by position, so it holds in whatever order the positions are filled."""

    def start(self, request: SampleRequest) -> int | None:
        """The first position at which the answer may stop."""
        return request.answer.start + request.params.min_tokens if request.params.min_tokens else None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        # A config may name a stop id that the model cannot write.
        stop_ids = [token for token in user.request.stop_ids if 0 <= token < self.context.vocab_size]
        constraint = user.request.constraint  # at its frontier `GrammarMask` decides, since only a stop may be left
        frontier = constraint.frontier if constraint and constraint.guided and constraint.is_open else None
        for proposal, position in enumerate(batch.positions[user.start : user.end].tolist(), user.start):
            if position < user.state and position != frontier:
                yield from ((proposal, token) for token in stop_ids)


class BadWordEndings(_Bans):
    """For words of several tokens, from the tokens on both sides. `BadWordsMixin` checks those of one step."""

    def start(self, request: SampleRequest) -> BadWords | None:
        return request.bad_words if request.bad_words and request.bad_words.reach else None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        request, words, first, end = user
        positions, block = batch.positions[first:end].tolist(), batch.blocks[batch.block_of[first]]
        if block.keeps_best:  # a canvas holds noise, so its decoder finds the words
            yield from ((first + position - positions[0], token) for position, token in block.banned)
            return
        start, tokens = words.near(positions, request.tokens, request.answer)
        for proposal, position in enumerate(positions, first):
            if position < request.answer.stop:
                yield from ((proposal, token) for token in words.completing(tokens, position - start))


class DecoderBans(_Bans):
    """Those that a decoder with one open block asks for."""

    def start(self, request: SampleRequest) -> bool | None:
        return request.bans_tokens or None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        if banned := batch.blocks[batch.block_of[user.start]].banned:
            proposals = {at: row for row, at in enumerate(batch.positions[user.start : user.end].tolist(), user.start)}
            yield from ((proposals[position], token) for position, token in banned if position in proposals)
