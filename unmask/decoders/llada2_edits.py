"""LLaDA2.2's edits: a proposal may also delete its position, or split it in two, and so shift the rest of its block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Lack, Step
from unmask.decoders.block import BlockDecoder, BlockDiffusion
from unmask.decoders.masked import even
from unmask.decoders.open_blocks import MaskedBlock
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError
from unmask.sampler.batch import SampleRequest
from unmask.sampler.random import Stream, uniform

MAX_ESCAPES = 5  # tries to leave a loop, in one step
MAX_STEPS = 1000  # a block that has not ended by then gets its final round
MAX_SPARE_STEPS = 128  # steps in a row with no quota, which may write nothing


@dataclass(frozen=True, kw_only=True)
class ShiftingEdits(BlockDiffusion):
    delete_id: int
    split_id: int

    def resolve(self, params: SamplingParams) -> SamplingParams:
        resolved = super().resolve(params)
        if (resolved.block_size or 1) % (count := self.routing_block):
            message = f"block_size must be a multiple of {count}: this model routes {count} positions at once"
            raise ParameterError("block_size", message)
        return resolved

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        reason = "this model deletes and inserts tokens, within one whole block at a time"
        yield Lack(["max_open_blocks", "sub_block_size"], reason)
        yield Lack(["return_trajectory"], "this model deletes and inserts tokens, which writes do not show")
        if params.commit == "refine":
            yield Lack(["commit"], reason)
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return ShiftingDecoder(request, self, max_model_len)


class ShiftingBlock(MaskedBlock):
    """A block whose tokens can move. Once a grammar guides the answer they may not, so it has only ordinary edits."""

    __slots__ = ("closing", "drafts", "operations", "originals", "post_steps")

    def __init__(
        self,
        request: SampleRequest,
        index: int,
        positions: Sequence[int],
        writable: Sequence[int],
        scheme: ShiftingEdits,
    ) -> None:
        super().__init__(request, index, positions, writable, even)
        self.greedy_edits = True
        self.operations = (scheme.delete_id, scheme.split_id)
        self.originals = set(writable)  # the masks that it started with, wherever they now are
        self.post_steps = 0  # those that begin with none of them, the next step included
        self.closing = False  # it has had its final round
        self.drafts: set[tuple[int, ...]] = set()  # all that it has held, to notice a loop

    @property
    def shifts(self) -> bool:
        return not self.request.guided

    def plan(self, has_quota: bool = True) -> None:
        if not self.shifts:
            self.banned = frozenset((position, token) for position in self.writable for token in self.operations)
            return super().plan()
        self.banned, self.candidates = frozenset(), self.masks
        self.editable = [] if self.closing else sorted(set(self.writable).difference(self.masks))
        share, extra = divmod(len(self.writable), self.steps)
        due = self._fixed_quota or share + (self.step < extra)
        self.quota = len(self.masks) - (max(len(self.originals) - due, 0) if self.step < self.steps else 0)

    def is_final(self, chosen: dict[int, int]) -> bool:
        """Whether this step fills every mask, and may neither delete nor split."""
        if self.closing or self.step >= max(MAX_STEPS, self.steps):
            return True
        if self._edit_steps:
            return self.post_steps >= self._edit_steps
        return bool(self.originals) and self.originals <= chosen.keys()

    def end_step(self, changed: bool) -> None:
        self.step += 1
        if not (changed or self.quota):  # at temperature 0, each step until the last would repeat this one
            self.step = max(self.step, self.steps - (MAX_SPARE_STEPS if self.temperature else 0))
        self.post_steps += not self.originals
        self.done = not self.masks and (not changed or self.closing or self.post_steps > self._edit_steps)


class ShiftingDecoder(BlockDecoder):
    """Denoises blocks whose edits can shift tokens.

    A step that needs a position's next best token runs again, with the same draws and that position's token banned.
    That is rare, and so costs less than keeping the runners-up of every step.
    """

    scheme: ShiftingEdits

    def __init__(self, request: SampleRequest, scheme: ShiftingEdits, max_model_len: int) -> None:
        self._moved: dict[int, int] = {}  # for each token that the last step moved: its position, and where it was
        self._chosen: list[int] | None = None  # while a step is run again, the positions that it writes
        self._final = False
        self._escapes = 0
        super().__init__(request, scheme, max_model_len)

    def write(self, step: Step, first: int) -> None:
        block, self._moved, self.edits = self._block, {}, []
        if not block.shifts:
            super().write(step, first)
        elif (draft := self._draft_of(step, first)) is not None:
            step.writes[first] |= {at: token for at, token in draft.items() if token not in block.operations}
            self.edits = self._apply(draft)
            self.denoising_steps += 1

    def plan_next(self) -> None:
        self.request.draw_step = self.denoising_steps
        if self._chosen is None:
            super().plan_next()

    def move_with_tokens(self, by_position: dict[int, Any]) -> None:
        by_position.update({position: by_position[source] for position, source in self._moved.items()})

    @property
    def _repeats(self) -> int:
        """Each of `steps` can edit or shift, even with no quota."""
        return super()._repeats + (self.params.steps or 0)

    def _new_block(self, positions: Sequence[int], writable: Sequence[int]) -> MaskedBlock:
        self._block = ShiftingBlock(self.request, self.opened, positions, writable, self.scheme)
        return self._block

    def _draft_of(self, step: Step, first: int) -> dict[int, int] | None:
        """Takes the step's writes, with their deletes and splits. None if the step has to run again."""
        block, batch, writes = self._block, step.output.batch, step.writes[first]
        if self._chosen is None:
            self._final, self._escapes = block.is_final(writes), 0
            self._chosen = sorted({*writes, *(block.masks if self._final else ())})
        writes.clear()
        own = step.proposals(first, first + 1)
        proposed = dict(zip(batch.positions[own].tolist(), step.output.tokens[own].tolist(), strict=True))
        draft = {position: proposed[position] for position in self._chosen}
        whole = tuple(draft.get(position, self.tokens[position]) for position in block.writable)
        differing = [position for position, token in draft.items() if token != self.tokens[position]]
        if self._final and (moving := [position for position, token in draft.items() if token in block.operations]):
            self._ban(moving, block.operations)
        elif not self._final and differing and whole in block.drafts and self._escapes < MAX_ESCAPES:
            (draw,) = uniform(self.request.seed, self._escapes, self.denoising_steps, Stream.NOISE)
            picked = differing[int(draw * len(differing))]
            self._ban([picked], [draft[picked]])
            self._escapes += 1
        else:
            block.drafts.add(whole)
            self._chosen = None
            return draft
        return None

    def _ban(self, positions: list[int], tokens: Sequence[int]) -> None:
        """Makes these positions take their best token that is not in `tokens`. Editable positions are greedy."""
        block = self._block
        kept = {ban for ban in block.banned or () if ban[0] not in positions}
        block.banned = frozenset(kept.union((position, token) for position in positions for token in tokens))
        block.candidates = [position for position in block.candidates if position not in positions]
        block.editable = sorted({*block.editable, *positions})

    def _apply(self, draft: dict[int, int]) -> list[int]:
        """Rewrites the block. Returns where the tokens that replaced others now are."""
        block, tokens, mask_id = self._block, self.tokens, self.scheme.mask_id
        start, masks = block.writable[0], set(block.masks)
        before, replaced = tokens[start:], set()
        sources: list[int | None] = []  # for each position, the one that it was; None is a new mask
        for position in block.writable:
            token = draft.get(position, tokens[position])
            if token in block.operations:
                sources += [] if token == self.scheme.delete_id else [None, position]
                continue
            sources.append(position)
            if token != tokens[position]:
                tokens[position], self.commit_steps[position] = token, self.denoising_steps
                replaced |= {position} - masks
                masks.discard(position)
        places = dict(zip(block.writable, [*sources, *[None] * len(before)], strict=False))
        kept = {position: source for position, source in places.items() if source is not None and source not in masks}
        tokens[start:] = [tokens[kept[position]] if position in kept else mask_id for position in places]
        for position in self._forbidden():
            tokens[position] = mask_id
            kept.pop(position, None)
        self._moved = {position: source for position, source in kept.items() if position != source}
        self.commit_steps[start:] = [self.commit_steps[self._moved.get(position, position)] for position in places]
        block.masks = [position for position in places if position not in kept]
        originals = block.originals & masks
        block.originals = {position for position, source in places.items() if source in originals}
        block.closing = self._final
        block.end_step(changed=tokens[start:] != before)
        return [position for position, source in kept.items() if source in replaced]

    def _forbidden(self) -> list[int]:
        """The positions at which shifting has completed a bad word, or put a stop token before `min_tokens`."""
        request, tokens, writable = self.request, self.tokens, self._block.writable
        earliest_stop = self.generated[0] + (self.params.min_tokens or 0)
        found = [position for position in writable if position < earliest_stop and tokens[position] in request.stop_ids]
        if words := request.bad_words:
            start, near = words.near(writable, tokens, request.answer)
            found += [start + index for index in words.ends(near)]
        return found
