"""Fully bidirectional denoising. Every row sees the whole sequence, so no KV is ever final or shared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Lack, Step, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout, Span

CACHED_BLOCK_SIZE = 32  # Fast-dLLM's, for a family that has no blocks of its own


@dataclass(frozen=True, kw_only=True)
class Bidirectional(MaskedScheme):
    closing_id: int | None = None  # a masked LM's end-of-input token: if the prompt ends with it, the answer goes first
    takes_guidance: bool = False  # guidance mixes hidden states in place of logits, so the head must be linear

    infills = True
    settings = MaskedScheme.settings | {"cfg_scale"}
    caches = ("prefix", "dual")

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        resolved = super().with_defaults(params)
        needs_blocks = resolved.approximate_cache and not resolved.block_size
        return replace(resolved, block_size=CACHED_BLOCK_SIZE) if needs_blocks else resolved

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        yield Lack(
            ["max_open_blocks"], "this model is fully bidirectional, and already runs all its blocks in every step"
        )
        if self.shift and (params.commit == "refine" or params.edit_threshold is not None):
            reason = "edits and 'refine' rewrite a block's first token, which a cached step cannot predict here"
            yield Lack(["approximate_cache"], reason, ("commit" if params.commit == "refine" else "edit_threshold",))
        if not self.takes_guidance:
            yield Lack(
                ["cfg_scale"], "this model was not trained on text that is all masks, which guidance compares with"
            )
        if params.approximate_cache:
            reason = "guidance runs the whole sequence, so it has no approximate_cache"
            yield Lack(["cfg_scale"], reason, ("approximate_cache",))
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        generated: Sequence[int] = prompt.gaps
        if not generated:
            closed = request.tokens[-1] == self.closing_id
            after = output_positions(request, max_model_len)
            generated = range(after.start - closed, after.stop - closed)
            request.tokens[generated[0] : generated[0]] = [self.mask_id] * len(generated)
        if generated[0] < self.shift:
            raise ParameterError(
                "prompt", "this model predicts each token from the one before, so a gap cannot be first"
            )
        shortest = prompt.shortest_gap or len(generated)
        if request.params.approximate_cache:
            return CachedDecoder(request, generated, self, shortest)
        return (GuidedDecoder if request.params.cfg_scale else BidirectionalDecoder)(request, generated, self, shortest)


def seen_whole(length: int) -> Layout:
    return Layout(spans=(Span(0, length, max_anchor=length),))


def unconditional(plan: Plan, kept: Sequence[int], mask_id: int, scale: float) -> Plan:
    """The other branch of classifier-free guidance: the same rows, with a mask at every position that is not `kept`."""
    tokens = [mask_id] * len(plan.tokens)
    for position in kept:
        tokens[position] = plan.tokens[position]
    return Plan(tokens, plan.layout, window_start=0, shareable=0, guidance=scale)


class BidirectionalDecoder(MaskedDecoder):
    """All masks are there from the first step. Blocks only limit the candidates; by default there is one.

    If the gap may be shorter, the first steps write nothing. They show the model each length from the longest down, and
    the one with the lowest mean entropy is filled: a model is surest of a gap that is as long as the missing text.
    """

    def __init__(self, request: SampleRequest, generated: Sequence[int], scheme: Bidirectional, shortest: int) -> None:
        super().__init__(request, generated, scheme)
        self.max_length = len(self.tokens)
        self._untried = range(shortest, len(generated) + 1) if shortest < len(generated) else range(0)
        self._tried: list[tuple[float, int]] = []  # each mean entropy, with its length
        self._plan_first()

    def advance(self, step: Step, first: int) -> None:
        if not self._untried:
            return super().advance(step, first)
        self._tried.append((step.output.entropy[step.proposals(first, first + 1)].mean(), len(self.generated)))
        self._untried = self._untried[:-1]
        start, length = self.generated[0], self._untried[-1] if self._untried else min(self._tried)[1]
        self.tokens[start : start + len(self.generated)] = [self.scheme.mask_id] * length
        self.generated = self.request.generated = range(start, start + length)
        self.request.draw_step = 0  # so that the fill is that of a gap whose length was given
        self._plan_first()

    @property
    def most_steps(self) -> int:
        return len(self._untried) + super().most_steps

    def _plan_first(self) -> None:
        """Plans the first step at the sequence's present length."""
        self.layout = seen_whole(len(self.tokens))
        if not self._untried:
            return self.plan_next()
        trial = OpenBlock(self.request, 0, temperature=0.0, candidates=list(self.generated), certain=True)
        self.plan = Plan(self.tokens, self.layout, 0, 0, [trial], self.scheme.shift)

    def _open_next(self) -> None:
        if not self.open:
            positions = self.generated[self.settled :][: self.params.block_size]
            self._open(positions, positions)

    def _window_start(self) -> int:
        return 0


class GuidedDecoder(BidirectionalDecoder):
    """Classifier-free guidance. The runner mixes in the hidden states of a branch whose prompt is all masks."""

    _copied = 0  # how many settled tokens that branch already has

    def plan_next(self) -> None:
        super().plan_next()
        if self.unconditional:
            for position in self.generated[self._copied :]:
                self.unconditional.tokens[position] = self.tokens[position]
            self._copied = self.settled

    def _plan_first(self) -> None:
        self.unconditional = None
        super()._plan_first()
        self.unconditional = unconditional(self.plan, self.generated, self.scheme.mask_id, self.params.cfg_scale or 0.0)
        if (sequence := self.request.sequence) and sequence.partner:  # The pair is running, and its length has changed.
            sequence.partner.plan = self.unconditional


class CachedDecoder(BidirectionalDecoder):
    """Fast-dLLM's approximate caches. A block's first step, the refresh, runs everything, and later ones reuse its KV.

    Those run from the block to the sequence's end with the prefix cache, and the block alone with the dual cache.
    """

    def plan_next(self) -> None:
        is_new = not self.open
        super().plan_next()
        block, shift = self.open[0], self.scheme.shift
        if is_new or (shift and block.masks[0] == block.positions[0]):
            # The kept KV comes from the tokens as they are now, so a copy of them can compute it again.
            self._refresh = Plan(self.tokens.copy(), self.layout, 0, 0, reusable=len(self.tokens))
            self.plan = self._refresh._replace(tokens=self.tokens, blocks=[block], shift=shift)
            if shift:  # Only this step runs the row that predicts the block's first token.
                block.candidates, block.quota, block.step = block.masks[:1], 1, 0
        elif self.plan.if_preempted is None:
            end = block.positions[-1] + 1 if self.params.approximate_cache == "dual" else None
            self.plan = self.plan._replace(window_start=block.positions[0], window_end=end, if_preempted=self._refresh)
