"""One open block of a masked model: what it asks of the next step, and when it is finished."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.random import Stream, uniform
from unmask.sampler.rules import refine_threshold

REMASK_PROBABILITY = 0.1

# A step's *quota* is the fewest masks that it has to fill. A schedule gives it, from the step's number, the block's
# steps and size, and the masks left. A step whose quota is 0 is skipped, and costs no forward. With the same masks
# left, no such step may follow one that has a quota.
Schedule = Callable[[int, int, int, int], int]


class MaskedBlock(OpenBlock):
    """A block whose masks are filled step by step. With edits on, it then stays open until a step changes nothing."""

    __slots__ = (
        "_edit_steps",
        "_fixed_quota",
        "_schedule",
        "_sub_block_size",
        "done",
        "edit_steps_left",
        "first_unsettled",
        "masks",
        "positions",
        "size",
        "writable",
    )

    def __init__(
        self, request: SampleRequest, index: int, positions: Sequence[int], writable: Sequence[int], schedule: Schedule
    ) -> None:
        params = request.params
        super().__init__(request, index, params.temperature or 0.0)
        self.size = size = len(positions)
        self.steps = params.steps or size
        self.positions = positions  # all of the block, given tokens included
        self.writable = writable  # the ones that are generated
        self.masks = list(writable)  # a position is masked if it is listed here, whatever its token
        self.first_unsettled = writable[0]  # the first position whose token can still change
        self.edit_threshold = params.edit_threshold
        self.edit_steps_left = self._edit_steps = 0 if params.edit_threshold is None else params.max_edit_steps or 0
        self.done = False
        self._schedule = schedule
        self._sub_block_size = params.sub_block_size
        self._fixed_quota = min(params.min_tokens_per_step or 0, size)  # if 0, the schedule decides
        if params.commit == "apd" and not self._fixed_quota:
            self._fixed_quota = -(-size // self.steps)

    @property
    def progress(self) -> float:
        return (self.size - len(self.masks)) / self.size

    def plan(self, has_quota: bool = True) -> None:
        """Sets the next step's candidates and quota. A block has no quota while the one before it has to catch up."""
        masks = self.masks
        self.candidates = self._leftmost_sub_block(self._sub_block_size) if self._sub_block_size and masks else masks
        if self.edit_threshold is not None:
            self.editable = sorted(set(self.writable).difference(masks))
        if not (has_quota and masks):
            self.quota = 0
            return
        if not (quota := self._fixed_quota or self._schedule(self.step, self.steps, self.size, len(masks))):
            self.step = bisect_left(range(self.steps), 1, self.step, key=self._quota_at)
            quota = self._quota_at(self.step)
        self.quota = quota

    def advance(self, writes: dict[int, int]) -> Sequence[int]:
        """Notes a step's writes, and returns the positions that go back to being masks."""
        if masks := self.masks:
            for position in writes.keys() - self.editable if self.editable else writes:
                del masks[bisect_left(masks, position)]
            if self.quota:  # a block does not age while it waits for an earlier one
                self.step += 1
        else:
            self.edit_steps_left = self.edit_steps_left - 1 if writes else 0
        self._update()
        return ()

    def fill(self, position: int) -> None:
        """Notes that a mask was filled between two steps, by a grammar."""
        self.masks.remove(position)
        self._update()

    def reopen(self, position: int) -> Sequence[int]:
        """Masks the block again from this position on, and gives back the steps that those tokens took."""
        if again := self.writable[bisect_left(self.writable, position) :]:
            self.masks[bisect_left(self.masks, position) :] = again
            self.step = min(self.step, self._step_to_resume())
            self.edit_steps_left = self._edit_steps
            self.done = False
            self._update()
        return again

    def _quota_at(self, step: int) -> int:
        return self._schedule(step, self.steps, self.size, len(self.masks))

    def _step_to_resume(self) -> int:
        return int(self.progress * self.steps)

    def _update(self) -> None:
        if not self.masks:
            self.done = not self.edit_steps_left
        elif self.edit_threshold is None:
            self.first_unsettled = self.masks[0]

    def _leftmost_sub_block(self, size: int) -> list[int]:
        end = (bisect_left(self.positions, self.masks[0]) // size + 1) * size
        return self.masks[: bisect_left(self.masks, self.positions[end])] if end < self.size else self.masks


class RefinedBlock(MaskedBlock):
    """Every round may overwrite any generated position, and all but the last mask some of them again."""

    __slots__ = ()

    def plan(self, has_quota: bool = True) -> None:
        self.edit_threshold = refine_threshold(self.step)
        self.candidates = self.masks
        self.editable = sorted(set(self.writable).difference(self.masks))

    def advance(self, writes: dict[int, int]) -> Sequence[int]:
        draws = uniform(self.request.seed, self.writable, self.step, Stream.NOISE)
        self.step += 1
        unlucky = zip(self.writable, draws < REMASK_PROBABILITY, strict=True)
        verified = self.request.num_verified_tokens
        again = [position for position, chosen in unlucky if chosen and self.step < self.steps and position >= verified]
        self.masks = sorted(set(self.masks).difference(writes).union(again))
        self._update()
        return again

    def _step_to_resume(self) -> int:
        return self.steps - 1

    def _update(self) -> None:
        self.done = self.step >= self.steps and not self.masks
