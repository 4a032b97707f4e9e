"""What all masked-diffusion decoders share: filling and editing the masks of open blocks."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from unmask.decoders.base import COMMON, Decoder, Scheme, Step
from unmask.decoders.quota import Schedule, even
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.params import SamplingParams

DEFAULT_EDIT_STEPS = 16

# The commit rules on which each setting has an effect.
RULES_OF = {
    "threshold": ("threshold",),
    "rank_by": ("static", "threshold"),
    "min_tokens_per_step": ("static", "threshold", "left_to_right", "apd"),
    "apd_aggressiveness": ("apd",),
    "delay_endings": ("apd",),
}
ANY_RULE = COMMON | {"block_size", "sub_block_size", "steps", "commit", "edit_threshold"}


@dataclass(frozen=True, kw_only=True)
class MaskedScheme(Scheme):
    schedule: Schedule = even
    shift: int = 0  # 1 when the row before a position predicts it
    raw_confidence: bool = False

    def objection(self, name: str, params: SamplingParams) -> str | None:
        if name in RULES_OF:
            rules = " or ".join(map(repr, RULES_OF[name]))
            return None if params.commit in RULES_OF[name] else f"it needs commit={rules}, not {params.commit!r}"
        if name == "max_edit_steps":
            return "edits are off; set edit_threshold" if params.edit_threshold is None else None
        return None if name in ANY_RULE else "masked-diffusion models do not have it"


@dataclass(slots=True, eq=False)
class MaskedBlock(OpenBlock):
    positions: Sequence[int] = ()  # all of the block, given tokens included
    writable: Sequence[int] = ()  # the ones that are generated
    masks: list[int] = field(default_factory=list)  # being masked is this list, never a token's value
    edit_steps_left: int = 0  # steps that may still begin with no mask in the block

    @property
    def done(self) -> bool:
        return not self.masks and not self.edit_steps_left


class MaskedDecoder(Decoder):
    """A subclass says which blocks open when, and which rows run."""

    def __init__(self, request: SampleRequest, generated: Sequence[int], scheme: MaskedScheme) -> None:
        super().__init__(request, generated)
        request.shift = scheme.shift
        request.raw_confidence = scheme.raw_confidence
        self.scheme = scheme
        self.params = request.params
        self.editing = self.params.edit_threshold is not None
        self.open: list[MaskedBlock] = []  # oldest first; they finish in this order
        self.opened = 0

    @abstractmethod
    def _open_next(self) -> None:
        """Calls `_open` if a block is due, and sets `frozen` and `needed`."""

    def advance(self, step: Step, first: int) -> None:
        self.edits = []
        for block in self.open:
            if not block.done:
                self._apply(block, step.writes[first])
                first += 1
        self.denoising_steps += 1
        while self.open and self.open[0].done:
            self.settled = bisect_left(self.generated, self.open.pop(0).positions[-1] + 1)
        if self.open and not self.editing:  # otherwise nothing in an open block is settled
            self.settled = bisect_left(self.generated, self.open[0].masks[0])
        if self.settled < len(self.generated):
            self._plan()

    def draft(self) -> list[int | None]:
        masks = {position for block in self.open for position in block.masks}
        end = bisect_left(self.generated, len(self.tokens))
        return [None if position in masks else self.tokens[position] for position in self.generated[self.settled : end]]

    def _open(self, positions: Sequence[int], writable: Sequence[int]) -> None:
        params = self.params
        block = MaskedBlock(self.request, self.opened, params.temperature or 0.0, steps=params.steps or len(positions))
        block.positions, block.writable, block.masks = positions, writable, list(writable)
        if self.editing:
            block.edit_steps_left = DEFAULT_EDIT_STEPS if params.max_edit_steps is None else params.max_edit_steps
        self.open.append(block)
        self.opened += 1

    def _apply(self, block: MaskedBlock, writes: dict[int, int]) -> None:
        for position, token in writes.items():
            self.tokens[position] = token
            self.commit_steps[position] = self.denoising_steps
        if block.editable:
            self.edits += [position for position in block.editable if position in writes]
        if block.masks:
            block.masks = [position for position in block.masks if position not in writes]
            block.step += block.quota > 0
        else:
            block.edit_steps_left = block.edit_steps_left - 1 if writes else 0

    def _plan(self) -> None:
        self._open_next()
        self.blocks = []
        for block in self.open:
            if not block.done:
                block.candidates = self._candidates(block)
                block.quota = self._quota(block)
                if self.editing:
                    block.editable = sorted(set(block.writable).difference(block.masks))
                self.blocks.append(block)

    def _candidates(self, block: MaskedBlock) -> list[int]:
        size = self.params.sub_block_size
        if not size or not block.masks:
            return block.masks
        end = (bisect_left(block.positions, block.masks[0]) // size + 1) * size
        return (
            block.masks[: bisect_left(block.masks, block.positions[end])] if end < len(block.positions) else block.masks
        )

    def _quota(self, block: MaskedBlock) -> int:
        size, left = len(block.positions), len(block.masks)
        if not left or self.params.min_tokens_per_step:
            return min(self.params.min_tokens_per_step or 0, left)
        if self.params.commit == "apd":
            return -(-size // block.steps)
        while not (quota := self.scheme.schedule(block.step, block.steps, size, left)):
            block.step += 1
        return quota
