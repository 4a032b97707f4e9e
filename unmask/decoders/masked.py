"""What all masked-diffusion models share: the settings that they honour, and the steps over their open blocks."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.config.registered import commit_rules
from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.base import Decoder, Scheme, Step
from unmask.decoders.frontier import Frontier
from unmask.decoders.open_blocks import MaskedBlock, RefinedBlock
from unmask.decoders.quota import Schedule, even
from unmask.decoders.settings import Lack
from unmask.sampler.batch import SampleRequest

# For what neither the request nor the family sets.
FALLBACKS = SamplingParams(
    threshold=0.9, entropy_bound=0.1, max_edit_steps=16, open_block_threshold=0.1, semi_complete_threshold=0.9
)
REFINE_ROUNDS = 2
RULE_SETTINGS = settings_in("commit")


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
        if params.edit_threshold is None:
            yield Lack(["max_edit_steps"], "edits are off; set edit_threshold", ("commit",))
        if params.max_open_blocks == 1:
            reason = "it needs max_open_blocks above 1"
            yield Lack(["open_block_threshold", "semi_complete_threshold"], reason, ("commit", "max_open_blocks"))
        yield Lack({"mode"} - self.settings, "this model has only one")
        reason = "it is for fully bidirectional models, and this one's prompt does not see its answer"
        yield Lack({"approximate_cache", "cfg_scale"} - self.settings, reason)
        yield from super().lacks(params)


class MaskedDecoder(Decoder):
    """A subclass says which blocks open when, and which rows run."""

    def __init__(self, request: SampleRequest, generated: Sequence[int], scheme: MaskedScheme) -> None:
        super().__init__(request, generated)
        request.shift = scheme.shift
        request.raw_confidence = scheme.raw_confidence or request.params.commit == "apd"
        self.scheme = scheme
        self.params = request.params
        self.open: list[MaskedBlock] = []  # oldest first; they finish in this order
        self.opened = 0
        self.max_open = self.params.max_open_blocks or 1
        self._first_unsettled = -1  # a position
        self._frontier = self.constraint and Frontier(
            self.constraint, self.open, self.tokens, self.commit_steps, scheme.mask_id
        )

    @abstractmethod
    def _open_next(self) -> None:
        """Calls `_open` if a block is due, and sets `shareable` and `window_start`."""

    def advance(self, step: Step, first: int) -> None:
        tokens, commit_steps, now = self.tokens, self.commit_steps, self.denoising_steps
        self.denoising_steps = now + 1
        if self.edits:
            self.edits = []
        if frontier := self._frontier:
            frontier.review(step, first)
        for block in self.open:
            if not block.done:
                writes = step.writes[first]
                first += 1
                for position, token in writes.items():
                    tokens[position] = token
                    commit_steps[position] = now
                if block.editable:
                    self.edits += [position for position in block.editable if position in writes]
                for position in block.advance(writes):
                    tokens[position] = self.scheme.mask_id
        if frontier:
            frontier.verify(now)
        if self.max_open == 1 and not block.done:  # most steps: the same rows run again
            if block.first_unsettled != self._first_unsettled:
                self._settle(block.first_unsettled)
            return block.plan()
        while self.open and self.open[0].done:
            self._settle(self.open.pop(0).positions[-1] + 1)
        if self.open:
            self._settle(self.open[0].first_unsettled)
        elif frontier:
            self._append_forced(now)
        if self.settled < len(self.generated):
            self._plan()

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
        """The steps of a block that may fill no mask."""
        if self.params.commit == "refine":
            return self.params.steps or 0
        return 0 if self.params.edit_threshold is None else self.params.max_edit_steps or 0

    def _open(self, positions: Sequence[int], writable: Sequence[int]) -> None:
        kind = RefinedBlock if self.params.commit == "refine" else MaskedBlock
        self.open.append(kind(self.request, self.opened, positions, writable, self.scheme.schedule))
        self.opened += 1

    def _settle(self, position: int) -> None:
        self._first_unsettled = position
        self.settled = self._count_before(position)

    def _count_before(self, position: int) -> int:
        """How many of the output's positions come before this one, which is not before the first."""
        if type(generated := self.generated) is range:
            return position - generated.start if position < generated.stop else len(generated)
        return bisect_left(generated, position)

    def _plan(self) -> None:
        self._open_next()
        self.blocks = []
        before = None
        for block in self.open:
            if not block.done:
                block.plan(has_quota=before is None or before.progress >= (self.params.semi_complete_threshold or 0))
                self.blocks.append(block)
            before = block
