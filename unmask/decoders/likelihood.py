"""Writes a continuation's log-likelihood, or a masked model's bound on it, as a weighted sum over forwards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import comb
from uuid import uuid4

import numpy as np

from unmask.config.sampling import SamplingParams
from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Decoder, Scheme, Step
from unmask.decoders.bidirectional import Bidirectional, seen_whole, unconditional
from unmask.decoders.block import BlockDiffusion, Pipelined
from unmask.decoders.nemotron import ThreeModes
from unmask.decoders.plan import Plan
from unmask.errors import ParameterError
from unmask.sampler.batch import SampleRequest
from unmask.sampler.random import Stream, random_bits, uniform
from unmask.scheduler.layout import Layout, Span
from unmask.scheduler.request import PageKey


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive tokens that the model generates together, after all that comes before them."""

    positions: range
    end: int  # of the rows. Those past the text are masks, as they are in generation
    layout: Layout
    shift: int
    masked: bool = True  # otherwise each token is predicted from those before it, which is exact


class Term(Decoder):
    """One forward of the sum. It generates nothing: the engine only scores its given tokens."""

    page_keys: list[PageKey]  # one list for all the terms of a piece, so that the text before it is hashed once

    def __init__(self, request: SampleRequest, plan: Plan, to_score: list[int], weight: float) -> None:
        super().__init__(request, ())
        self.plan, self.to_score, self.weight = plan, to_score, weight
        self.max_length, layout, start = len(self.tokens), plan.layout, plan.window_start
        self.min_rows = max(self.max_length - layout.cut(start), min(layout.block, start))

    def write(self, step: Step, first: int) -> None:
        raise AssertionError("a plan with no blocks is never advanced")


class Likelihood:
    """The terms of one continuation. The bound is LLaDA's; for a block model it is summed over blocks, as in BD3-LM."""

    def __init__(
        self,
        scheme: Scheme,
        params: SamplingParams,
        prompt: list[int],
        continuation: list[int],
        context: int,
        rows: int,
    ) -> None:
        """`rows` is the most that one forward takes."""
        self._params, self._mask_id = replace(params, prompt_logprobs=0), scheme.mask_id
        start = len(prompt) - (isinstance(scheme, Bidirectional) and prompt[-1] == scheme.closing_id)
        self._tokens = prompt[:start] + continuation + prompt[start:]
        self._start, self.length = start, len(self._tokens)
        self._pieces = self._cut(scheme, range(start, start + len(continuation)), context, rows)

    def largest(self) -> Iterator[Term]:
        """The largest term of each piece. If the engine can run these, it can run every term."""
        return (self._term(piece, piece.positions, 0) for piece in self._pieces)

    def terms(self, samples: int) -> Iterator[Term]:
        """The terms of every piece. The last piece comes first, since its forward caches the text before them all."""
        for piece in reversed(self._pieces):
            page_keys: list[PageKey] = []
            for positions, weight in self._scored(piece, samples):
                term = self._term(piece, positions, weight)
                term.page_keys = page_keys
                yield term

    def _scored(self, piece: Piece, samples: int) -> Iterator[tuple[Sequence[int], float]]:
        """The positions that each of a piece's terms scores, with the term's weight."""
        if not piece.masked:
            yield piece.positions, 1
            return
        seed = (self._params.seed or 0) % 2**64
        (own,) = random_bits(seed, piece.positions[0] - self._start, 0, Stream.SAMPLE).tolist()
        for chosen, share in _maskings(len(piece.positions), samples, own).items():
            yield [piece.positions[index] for index in chosen], share * len(piece.positions) / len(chosen)

    def _cut(self, scheme: Scheme, scored: range, context: int, rows: int) -> list[Piece]:
        start, stop = scored.start, scored.stop
        if isinstance(scheme, Bidirectional):
            return [Piece(scored, len(self._tokens), seen_whole(len(self._tokens)), scheme.shift)]
        if isinstance(scheme, Autoregressive) or self._params.mode in ("autoregressive", "self_speculation"):
            return [_next_tokens(scored[first : first + rows], Layout()) for first in range(0, len(scored), rows)]
        pieces = []
        if isinstance(scheme, ThreeModes):
            for seed in scored[:: (size := self._params.block_size or 1)]:
                end = min(seed + size, context)
                pieces.append(_next_tokens(range(seed, seed + 1), Layout()))
                pieces.append(Piece(range(seed + 1, min(end, stop)), end, Layout(spans=(Span(seed, end, end),)), 0))
        elif isinstance(scheme, BlockDiffusion):
            layout = scheme.layout_after(start, self._params)
            for edge in range(layout.cut(start), stop, layout.block):
                first, end = max(edge, start), min(edge + layout.block, stop if scheme.aligned_to_prompt else context)
                if scheme.shift and first == edge and not isinstance(scheme, Pipelined):
                    pieces.append(_next_tokens(range(edge, first := edge + 1), layout))
                pieces.append(Piece(range(first, min(end, stop)), end, layout, scheme.shift))
        else:
            raise ParameterError("continuations", "this model cannot score: only masked and autoregressive ones do")
        return [piece for piece in pieces if piece.positions]

    def _term(self, piece: Piece, positions: Sequence[int], weight: float) -> Term:
        tokens = self._tokens[: piece.end] + [self._mask_id] * (piece.end - len(self._tokens))
        for position in positions if piece.masked else ():
            tokens[position] = self._mask_id
        first = piece.positions[0]
        window_start = min(first - piece.shift, piece.layout.cut(first)) if piece.masked else first - 1
        request = SampleRequest(uuid4().hex, self._params, 0, frozenset(), tokens)
        rows = [position - piece.shift for position in positions]
        plan = Plan(tokens, piece.layout, window_start, shareable=window_start, scored=rows).trimmed()
        term = Term(request, plan, [self._tokens[position] for position in positions], weight)
        if scale := self._params.cfg_scale:
            term.unconditional = unconditional(plan, piece.positions, self._mask_id, scale)
        return term


def _next_tokens(positions: range, layout: Layout) -> Piece:
    return Piece(positions, positions[-1], layout, shift=1, masked=False)


def _maskings(length: int, samples: int, seed: int) -> dict[tuple[int, ...], float]:
    """Sets of indices to mask, with shares that sum to 1. All sizes are equally likely, as are the sets of one size.

    The sizes are spread evenly over the samples, for less variance. If there are no more sets than samples, all count.
    """
    if length < (samples + 1).bit_length():
        sets = (chosen for size in range(1, length + 1) for chosen in combinations(range(length), size))
        return {chosen: 1 / (length * comb(length, len(chosen))) for chosen in sets}
    offset = float(uniform(seed, 0, 0, Stream.ORDER)[0])
    counts: Counter[tuple[int, ...]] = Counter()
    orders = random_bits(seed, range(length), np.arange(samples)[:, None], Stream.NOISE).argsort()
    for sample, order in enumerate(orders):
        size = int((sample + offset) * length / samples) + 1
        counts[tuple(sorted(order[:size].tolist()))] += 1
    return {chosen: count / samples for chosen, count in counts.items()}
