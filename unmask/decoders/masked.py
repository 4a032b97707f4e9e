"""What all masked-diffusion models share: the settings that they honour, and the steps over their open blocks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.config.registered import commit_rules
from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.base import Decoder, Lack, Scheme, Step
from unmask.decoders.open_blocks import MaskedBlock, RefinedBlock, Schedule
from unmask.decoders.plan import Plan
from unmask.sampler.batch import SampleRequest
from unmask.scheduler.layout import Layout

# For what neither the request nor the family sets.
FALLBACKS = SamplingParams(
    threshold=0.9, entropy_bound=0.1, max_edit_steps=16, open_block_threshold=0.1, semi_complete_threshold=0.9
)
REFINE_ROUNDS = 2
RULE_SETTINGS = settings_in("commit")


def even(step: int, steps: int, size: int, left: int) -> int:
    """A quota schedule that spreads the block's size over its steps, with the remainder in the first ones."""
    return size // steps + (step < size % steps) or 1


def rounded_share(step: int, steps: int, size: int, left: int) -> int:
    """A quota schedule that divides the masks left by the steps left, and rounds halves to even."""
    return round(left / max(1, steps - step))


def linear_noise(step: int, steps: int, size: int, left: int) -> int:
    """A quota schedule that fills as large a share as the noise drops by. The noise falls linearly from 1 to 0.001."""
    if step >= steps - 1:
        return left
    now, after = (1 - i * (1 - 0.001) / steps for i in (step, step + 1))
    return int(left * (1 - after / now))


@dataclass(frozen=True, kw_only=True)
class MaskedScheme(Scheme):
    schedule: Schedule = even
    shift: int = 0  # 1 when the row before a position predicts it
    raw_confidence: bool = False  # confidence ignores temperature, top-k and top-p

    settings = RULE_SETTINGS.union(
        ("commit", "block_size", "sub_block_size", "edit_threshold", "max_edit_steps"),
        ("max_open_blocks", "open_block_threshold", "semi_complete_threshold"),
    )

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        resolved = super().with_defaults(params.over(self.defaults, FALLBACKS))
        # A family's defaults are for its own rule. Under another, the ones that mean something else give way.
        if resolved.commit == "refine":
            steps = resolved.steps if self.defaults.commit == "refine" else params.steps
            return replace(resolved, steps=steps or REFINE_ROUNDS, edit_threshold=None, max_open_blocks=1)
        if (own := self.defaults.commit) and own != resolved.commit and commit_rules()[own].counts_own_steps:
            resolved = replace(resolved, steps=params.steps)
        if params.steps and not params.min_tokens_per_step:
            return replace(resolved, min_tokens_per_step=None)
        return resolved

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        rules = commit_rules()
        for name in RULE_SETTINGS - (rules[params.commit].reads if params.commit else frozenset()):
            readers = " or ".join(repr(rule) for rule in rules if name in rules[rule].reads)
            yield Lack([name], f"it needs commit={readers}, not {params.commit!r}", ("commit",))
        if params.commit == "refine":
            reason = "commit='refine' rewrites one whole block in every step"
            yield Lack(["sub_block_size", "edit_threshold", "max_open_blocks"], reason, ("commit",))
            yield Lack(
                ["return_trajectory"], "commit='refine' masks tokens again, which writes do not show", ("commit",)
            )
        if params.approximate_cache:
            reason = "approximate_cache reuses stale KV, so a plain forward would not replay its steps"
            yield Lack(["return_trajectory"], reason, ("approximate_cache",))
        if params.edit_threshold is None:
            yield Lack(["max_edit_steps"], "edits are off; set edit_threshold", ("commit",))
        if params.max_open_blocks == 1:
            reason = "it needs max_open_blocks above 1"
            yield Lack(["open_block_threshold", "semi_complete_threshold"], reason, ("commit", "max_open_blocks"))
        yield Lack({"mode"} - self.settings, "this model has only one")
        reason = "it is for fully bidirectional models, and this one's prompt does not see its answer"
        yield Lack({"cfg_scale"} - self.settings, reason)
        yield from super().lacks(params)


class MaskedDecoder(Decoder):
    """Fills the masks of its open blocks. A subclass says when a block opens, and may choose other rows to run."""

    layout: Layout

    def __init__(self, request: SampleRequest, generated: Sequence[int], scheme: MaskedScheme) -> None:
        super().__init__(request, generated)
        request.raw_confidence = scheme.raw_confidence or request.params.commit == "apd"
        self.scheme = scheme
        self.params = request.params
        self.open: list[MaskedBlock] = []  # oldest first; they settle in this order
        self.opened = 0
        self.max_open = self.params.max_open_blocks or 1
        self._planned: list[MaskedBlock] = []  # the open blocks that are not done

    def write(self, step: Step, first: int) -> None:
        if not self.open:  # Between two blocks, a subclass has planned a single token.
            return self._take_next_token(step, first)
        tokens, commit_steps, now = self.tokens, self.commit_steps, self.denoising_steps
        self.denoising_steps, self.edits = now + 1, []
        for number, block in enumerate(self._planned, first):
            writes = step.writes[number]
            for position, token in writes.items():
                tokens[position] = token
                commit_steps[position] = now
            if block.editable:
                self.edits += [position for position in block.editable if position in writes]
            for position in block.advance(writes):
                tokens[position] = self.scheme.mask_id

    def settle(self) -> None:
        while self.open and self.open[0].done:
            self.settled = self._count_before(self.open.pop(0).positions[-1] + 1)
        if self.open:
            self.settled = self._count_before(self.open[0].first_unsettled)

    def plan_next(self) -> None:
        self._open_next()
        blocks, has_quota = [], True
        for block in self.open:
            if not block.done:
                block.plan(has_quota)
                blocks.append(block)
            has_quota = self.max_open == 1 or block.progress >= (self.params.semi_complete_threshold or 0)
        if blocks != self._planned:
            self._planned, start = blocks, self._window_start()
            self.plan = Plan(self.tokens, self.layout, start, start, blocks, self.scheme.shift)

    @property
    def has_draft(self) -> bool:
        return bool(self.open)

    def draft(self) -> list[int | None]:
        masks = {position for block in self.open for position in block.masks}
        tokens, last = self.tokens, self.open[-1].positions[-1] if self.open else -1
        positions = self.generated[self.settled : self._count_before(len(tokens))]
        return [None if position in masks or position > last else tokens[position] for position in positions]

    @property
    def most_steps(self) -> int:
        positions = len(self.generated) if self.scheme.infills else super().most_steps
        return positions + -(-positions // (self.params.block_size or self.max_length)) * self._repeats

    @property
    def _repeats(self) -> int:
        """How many of a block's steps may fill no mask."""
        if self.params.commit == "refine":
            return self.params.steps or 0
        return 0 if self.params.edit_threshold is None else self.params.max_edit_steps or 0

    def _open_next(self) -> None:
        """Calls `_open` if a block is due."""

    def _window_start(self) -> int:
        """The first row that runs in every step. The KV before it is final."""
        return self.open[0].positions[0]

    def _open(self, positions: Sequence[int], writable: Sequence[int]) -> None:
        self.open.append(self._new_block(positions, writable))
        self.opened += 1
        self.commit_steps += [0] * (len(self.tokens) - len(self.commit_steps))

    def _new_block(self, positions: Sequence[int], writable: Sequence[int]) -> MaskedBlock:
        kind = RefinedBlock if self.params.commit == "refine" else MaskedBlock
        return kind(self.request, self.opened, positions, writable, self.scheme.schedule)

    def _count_before(self, position: int) -> int:
        """How many of the output's positions come before this one, which is not before the first."""
        if type(generated := self.generated) is range:
            return position - generated.start if position < generated.stop else len(generated)
        return bisect_left(generated, position)
