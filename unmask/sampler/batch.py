"""The sampler's input: every open block of one step, flattened to one entry per proposal."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.random import Stream, as_uniform, mix, step_key

if TYPE_CHECKING:
    from unmask.sampler.processors.bad_words import BadWords
    from unmask.scheduler.request import Request

Flags = NDArray[np.bool_]


def int32(values: list[int]) -> NDArray[np.int32]:
    """Converts a list, several times as fast as NumPy does."""
    return np.frombuffer(struct.Struct(f"{len(values)}i").pack(*values), np.int32)


@dataclass(slots=True, eq=False)
class SampleRequest:
    """One answer in progress, as commit rules, mixins and logits processors see it. They change only `state`."""

    id: str
    params: SamplingParams  # with the model's defaults filled in
    seed: int
    stop_ids: frozenset[int]
    tokens: list[int]  # the prompt and all that follows, including tokens that may still change
    constraint: Constraint | None = None  # where it stands in its grammar
    bad_words: "BadWords | None" = None
    sequence: "Request | None" = None  # its place in the scheduler, while it is in an engine
    # Its decoder sets these when the answer begins.
    generated: Sequence[int] = ()  # the output's positions, up to its length limit
    thought_end: int | None = 0  # the position after thoughts that the decoder lays out itself; None until they end
    raw_confidence: bool = False  # confidence ignores temperature, top-k and top-p
    # These count its steps.
    forwards: int = 0  # those that have made proposals for it
    draw_step: int = 0  # with the seed and a position, it decides a random draw. A decoder may set it, to repeat one
    # These last as long as the answer does.
    state: dict[Any, Any] = field(default_factory=dict)  # for mixins and commit rules, each under a key of its own
    processor_states: dict[Any, Any] = field(default_factory=dict)  # what `start` gave, for each processor that it uses
    has_new_params: bool = True  # the processors have yet to be asked whether these settings use them

    @property
    def slot(self) -> int:
        """Its row in the tables that stay on the device. It gets another after a preemption."""
        return self.sequence.slot if self.sequence else 0

    @property
    def num_final_tokens(self) -> int:
        """How many of the first `tokens` never change again."""
        return self.sequence.plan.shareable if self.sequence else 0

    @property
    def guided(self) -> bool:
        """Whether a grammar has had to step in, and now decides one more position in each step."""
        return self.constraint is not None and self.constraint.guided

    @property
    def num_verified_tokens(self) -> int:
        """How many of the first `tokens` a grammar has accepted, the prompt included. 0 without a grammar."""
        return self.constraint.frontier if self.constraint else 0

    @property
    def answer(self) -> range:
        """From the output's first position, or the first after a reasoning decoder's thoughts, to its last."""
        return range(max(self.generated[0], self.thought_end or 0), self.generated[-1] + 1)


@dataclass(slots=True, eq=False)
class OpenBlock:
    """The proposals that one block asks of the next step."""

    request: SampleRequest
    index: int  # counts the request's generated blocks from 0
    temperature: float
    greedy: bool = False  # take the best token even above temperature 0
    candidates: list[int] = field(default_factory=list)  # masked positions, ascending
    editable: list[int] = field(default_factory=list)  # positions whose token may be replaced
    step: int = 0  # of `steps`, from 0
    steps: int = 1
    quota: int = 1  # the fewest candidates to accept; 0 while an earlier block has to catch up
    edit_threshold: float | None = None
    certain: bool = False  # no rule or mixin can withhold its tokens, since their rows never run again
    choices: Sequence[Sequence[int]] = ()  # per candidate, tokens whose logits go to `SampleOutput.choice_logits`
    keeps_best: bool = False  # it is a canvas, which ends as each position's likeliest token and not as its draw
    wants_expected_embedding: bool = False  # has the head write `expected_embedding`
    expected_embedding: Tensor | None = None  # [proposals, hidden] on the device, one for each distribution
    # Positions, each with a token that it must not be. A decoder that may ban any sets it from its first step on.
    banned: frozenset[tuple[int, int]] | None = None
    greedy_edits: bool = False  # like `greedy`, for the editable positions alone


class SampleBatch:
    """Its arrays have an entry for each proposal. A block's are together: its candidates, then its editable ones."""

    def __init__(self, blocks: list[OpenBlock]) -> None:
        self.blocks = blocks
        self.params = [block.request.params for block in blocks]
        positions: list[int] = []
        for block in blocks:
            positions += block.candidates
            if block.editable:
                positions += block.editable
        self.positions = int32(positions).astype(np.int64)
        self.counts = candidates = int32([len(block.candidates) for block in blocks]).astype(np.int64)
        if has_edits := candidates.sum() < len(positions):
            self.counts = candidates + int32([len(block.editable) for block in blocks])
        self.starts = np.concatenate([[0], self.counts.cumsum()])  # block b has proposals starts[b] to starts[b + 1]
        self.block_of = np.arange(len(blocks)).repeat(self.counts)
        self._first = self.starts.take(self.block_of)  # the first proposal of the same block
        self._place = np.arange(len(self)) - self._first
        self.masked: Flags = self._place < candidates[self.block_of] if has_edits else np.ones(len(self), np.bool_)
        # The batch is made while the forward runs, so it gathers now what every commit needs.
        self.commits = self._by_value([params.commit for params in self.params])
        self.rankings = self._by_value([params.rank_by for params in self.params])
        self.certain: Flags = self.spread([block.certain for block in blocks], np.bool_)
        self.raw_confidence: Flags = self.spread([block.request.raw_confidence for block in blocks], np.bool_)

    def __len__(self) -> int:
        return len(self.positions)

    def spread(self, values: list[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
        """Repeats a value of each block for each of its proposals. As a float, None is NaN."""
        if values and dtype and values.count(values[0]) == len(values):
            return np.full(len(self), np.array(values[0], dtype))  # Most settings are the same in the whole batch.
        return np.array(values, dtype).take(self.block_of, axis=0)

    def per_block(self, value: Callable[[OpenBlock], Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
        """A value of each block, repeated for each of its proposals."""
        return self.spread([value(block) for block in self.blocks], dtype)

    def per_request(self, value: Callable[[SamplingParams], Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
        """A value of each block's settings, repeated for each of its proposals. As a float, None is NaN."""
        return self.spread([value(params) for params in self.params], dtype)

    @cached_property
    def quota(self) -> NDArray[np.int64]:
        return self.spread([block.quota for block in self.blocks], np.int64)

    @cached_property
    def threshold(self) -> NDArray[np.float32]:
        return self.spread([params.threshold for params in self.params], np.float32)

    @cached_property
    def seeds(self) -> NDArray[np.uint64]:
        return self.spread([block.request.seed for block in self.blocks], np.uint64)

    def uniform(self, stream: Stream) -> NDArray[np.float32]:
        """A fresh draw for each proposal."""
        seeds = np.array([block.request.seed for block in self.blocks], np.uint64)
        keys = step_key(seeds, int32([block.request.draw_step for block in self.blocks]), stream)
        return as_uniform(mix(keys.take(self.block_of), self.positions))

    def count(self, flags: Flags) -> NDArray[np.int64]:
        """For each proposal, how many in its block are flagged."""
        return np.add.reduceat(flags, self.starts[:-1], dtype=np.int64).repeat(self.counts)

    def rank(self, score: NDArray[Any], tier: NDArray[Any] | int = 0) -> NDArray[np.int64]:
        """Each proposal's place in its block, from 0: by rising `tier` (0 to 3), then by falling score.

        Non-finite scores come last in their tier, ties go to the lower position, and editable positions follow all
        candidates.
        """
        falling = np.where(np.isfinite(score), 0.0 - score, np.inf).astype(np.float32, copy=False)
        bits = falling.view(np.int32)
        # From the top, a sort key holds the block, whether the position is editable, the tier and the score.
        key = self.block_of << 35
        key |= (bits ^ (bits >> 31 | -(2**31))).view(np.uint32)  # in the order of the floats
        if np.any(tier) or not self.masked.all():
            key |= np.where(self.masked, tier, 4).astype(np.int64) << 32
        width = int(self.counts.max(initial=0)).bit_length()
        if 35 + width + len(self.blocks).bit_length() < 64:  # With the place below it, a far quicker sort will do.
            order = self._first + (np.sort(key << width | self._place) & (1 << width) - 1)
        else:
            order = key.argsort(kind="stable")
        rank = np.empty(len(self), np.int64)
        rank[order] = self._place
        return rank

    def _by_value(self, values: list[Any]) -> dict[Any, Flags]:
        """For each value that any block has, the proposals of those blocks."""
        if len(distinct := set(values)) == 1:
            return {values[0]: np.ones(len(self), np.bool_)}
        return {value: self.spread([own == value for own in values]) for value in distinct}
