"""One open block of a masked model: what it asks of the next step, and when it is finished."""

from bisect import bisect_left
from collections.abc import Sequence

from unmask.decoders.quota import Schedule
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.random import Stream, uniform
from unmask.sampler.rules import refine_threshold

REMASK_PROBABILITY = 0.1


class MaskedBlock(OpenBlock):
    """Its masks are filled step by step. With edits on, it then stays open until a step changes nothing."""

    __slots__ = ("done", "edit_steps_left", "masks", "positions", "writable")

    def __init__(self, request: SampleRequest, index: int, positions: Sequence[int], writable: Sequence[int]) -> None:
        params = request.params
        super().__init__(request, index, params.temperature or 0.0, steps=params.steps or len(positions))
        self.positions = positions  # all of the block, given tokens included
        self.writable = writable  # the ones that are generated
        self.masks = list(writable)  # being masked is this list, never a token's value
        self.edit_threshold = params.edit_threshold
        self.edit_steps_left = 0 if params.edit_threshold is None else params.max_edit_steps or 0
        self.done = False

    @property
    def progress(self) -> float:
        return (len(self.positions) - len(self.masks)) / len(self.positions)

    @property
    def first_unsettled(self) -> int:
        return self.masks[0] if self.edit_threshold is None else self.writable[0]

    def plan(self, schedule: Schedule, has_quota: bool) -> None:
        size = self.request.params.sub_block_size
        self.candidates = self._leftmost_sub_block(size) if size and self.masks else self.masks
        self.quota = self._quota(schedule) if has_quota and self.masks else 0
        if self.edit_threshold is not None:
            self.editable = sorted(set(self.writable).difference(self.masks))

    def advance(self, writes: dict[int, int]) -> Sequence[int]:
        """Returns the positions that go back to being masks."""
        if self.masks:
            for position in writes.keys() - self.editable if self.editable else writes:
                self.masks.remove(position)
            self.step += self.quota > 0  # a block does not age while it waits for an earlier one
        else:
            self.edit_steps_left = self.edit_steps_left - 1 if writes else 0
        self.done = not self.masks and not self.edit_steps_left
        return ()

    def _leftmost_sub_block(self, size: int) -> list[int]:
        end = (bisect_left(self.positions, self.masks[0]) // size + 1) * size
        return self.masks[: bisect_left(self.masks, self.positions[end])] if end < len(self.positions) else self.masks

    def _quota(self, schedule: Schedule) -> int:
        params, size = self.request.params, len(self.positions)
        if params.min_tokens_per_step:
            return min(params.min_tokens_per_step, size)
        if params.commit == "apd":
            return -(-size // self.steps)
        while not (quota := schedule(self.step, self.steps, size, len(self.masks))):
            self.step += 1
        return quota


class RefinedBlock(MaskedBlock):
    """Every round may overwrite any generated position, and all but the last mask some of them again."""

    __slots__ = ()

    def plan(self, schedule: Schedule, has_quota: bool) -> None:
        self.edit_threshold = refine_threshold(self.step)
        self.candidates = self.masks
        self.editable = sorted(set(self.writable).difference(self.masks))

    @property
    def first_unsettled(self) -> int:
        return self.writable[0]

    def advance(self, writes: dict[int, int]) -> Sequence[int]:
        draws = uniform(self.request.seed, self.writable, self.step, Stream.NOISE)
        self.step += 1
        unlucky = zip(self.writable, draws < REMASK_PROBABILITY, strict=True)
        again = [position for position, chosen in unlucky if chosen and self.step < self.steps]
        self.masks = sorted(set(self.masks).difference(writes).union(again))
        self.done = self.step >= self.steps and not self.masks
        return again
