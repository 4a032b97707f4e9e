"""Block diffusion: blocks are denoised left to right under block-causal attention, and finished ones stay cached."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Lack, Step, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.open_blocks import MaskedBlock
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest
from unmask.scheduler.layout import Layout, Span

# The delayed cache runs its whole block in every so many steps, as dKV-Cache does. This also bounds the steps that a
# preempted request has to run again.
REFRESH_STEPS = 8


@dataclass(frozen=True, kw_only=True)
class BlockDiffusion(MaskedScheme):
    # False: the grid starts at position 0, the prompt's tail shares the first block, and the last block is whole.
    # True: the grid starts at the prompt's end, and the last block is cut to the tokens still wanted.
    aligned_to_prompt: bool = False
    routing_block: int = 1  # consecutive positions whose experts are picked together

    pipelines: ClassVar[bool] = False  # a block can start before the one before it is finished, even with a shift

    @property
    def caches(self) -> tuple[str, ...]:
        """A subclass with a decoder of its own has no delayed cache. Nor has a model whose masks need other rows."""
        is_plain = type(self).start is BlockDiffusion.start and not self.shift and self.routing_block == 1
        return ("delayed",) if is_plain else ()

    def layout_after(self, prompt_length: int, params: SamplingParams) -> Layout:
        size = params.block_size or 1
        return Layout(size, -prompt_length % size if self.aligned_to_prompt else 0, grain=self.routing_block)

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        if self.shift and not self.pipelines:
            yield Lack(
                ["max_open_blocks"], "this model takes each block's first token from the finished block before it"
            )
        if params.approximate_cache == "delayed":
            if params.commit == "refine" or params.edit_threshold is not None:
                reason = "edits and 'refine' need the written rows in every step, which the delayed cache leaves out"
                yield Lack(["approximate_cache"], reason, ("commit", "edit_threshold"))
            if (params.max_open_blocks or 1) > 1:
                yield Lack(["approximate_cache"], "the delayed cache fills one block at a time", ("max_open_blocks",))
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        if request.params.approximate_cache == "delayed":
            return DelayedCacheDecoder(request, self, max_model_len)
        return (ShiftedBlockDecoder if self.shift else BlockDecoder)(request, self, max_model_len)


class BlockDecoder(MaskedDecoder):
    """Denoises blocks from left to right.

    A finished block's KV was computed while it still had masks. So its rows run once more, in the next block's first
    forward: the scheduler does that for any rows before the window that have no final KV.
    """

    keeps_plan = True  # all the steps of a block run the same rows

    def __init__(self, request: SampleRequest, scheme: BlockDiffusion, max_model_len: int) -> None:
        generated = output_positions(request, max_model_len)
        super().__init__(request, generated, scheme)
        size = self.params.block_size or 1
        self._cuts_last_block = scheme.aligned_to_prompt
        self.layout = scheme.layout_after(generated.start, self.params)
        end = generated.stop if scheme.aligned_to_prompt else self.layout.reach(generated[-1])
        self.max_length = min(end, max_model_len)
        self.min_rows = min(size * self.max_open, self.max_length)
        self._filling: MaskedBlock | None = None  # the open block, if it is the only one and its tokens never change
        self.plan_next()

    def advance(self, step: Step, first: int) -> None:
        """Takes a short way through the commonest step, which fills some of a block's masks and keeps the plan."""
        block, writes = self._filling, step.writes[first]
        if block is None or len(writes) >= len(masks := block.masks):
            return super().advance(step, first)
        tokens, commit_steps, now = self.tokens, self.commit_steps, self.denoising_steps
        for position, token in writes.items():
            tokens[position] = token
            commit_steps[position] = now
            masks.remove(position)
        self.denoising_steps = now + 1
        if (first_mask := masks[0]) != block.first_unsettled:
            block.first_unsettled = first_mask
            self.settled = self._count_before(first_mask)
        block.step += 1
        block.plan()

    def plan_next(self) -> None:
        super().plan_next()
        if self.max_open > 1:  # The last open blocks may be done, and only waiting for those before them.
            self.plan = self.plan.trimmed()

    def max_tokens_within(self, length: int) -> int:
        return (length if self._cuts_last_block else self.layout.cut(length)) - self.generated[0]

    def _open_next(self) -> None:
        if not self.open or (len(self.open) < self.max_open and self._may_open_another()):
            first = len(self.tokens)
            end = min(self.layout.reach(first), self.max_length)
            self.tokens += [self.scheme.mask_id] * (end - first)
            self._open(range(self.layout.cut(first), end), range(first, end))
            block = self.open[0]
            if self.keeps_plan and self.max_open == 1 and type(block) is MaskedBlock and block.edit_threshold is None:
                self._filling = block

    def _may_open_another(self) -> bool:
        return (
            len(self.tokens) < self.max_length
            and self.open[-1].progress >= (self.params.open_block_threshold or 0)
            and self.request.stop_ids.isdisjoint(self.draft())
        )


class DelayedCacheDecoder(BlockDecoder):
    """dKV-Cache's delayed cache. A written row runs in one more step, and then keeps that KV and leaves the forward.

    The stale KV lasts only while its block is open, since a finished block runs once more like any other.
    """

    keeps_plan = False
    _block: MaskedBlock | None = None  # the one that `_steps` counts for
    _steps = 0  # those that it had before the planned one
    _last_step: Plan  # the step before the next to be planned, with its own copy of the tokens and no proposals

    def plan_next(self) -> None:
        super().plan_next()
        block = self.open[0]
        self._steps = self._steps + 1 if block is self._block else 0
        self._block = block
        start = block.positions[0]
        plan = Plan(self.tokens, self.layout, start, start, [block])
        if self._steps > 1 and self._steps % REFRESH_STEPS:
            before = self._last_step.tokens
            changed = [position for position in block.writable if self.tokens[position] != before[position]]
            # The stale KV depends on every step since the last refresh, so only running those again restores it.
            plan = plan._replace(rows=sorted({*block.masks, *changed}), if_preempted=self._last_step)
        self.plan = plan
        self._last_step = plan._replace(tokens=self.tokens.copy(), blocks=())


class ShiftedBlockDecoder(BlockDecoder):
    """For a model whose rows predict the next position. A block's first token is not denoised.

    It is the best token at the last row of the forward that stores the block before.
    """

    def plan_next(self) -> None:
        if self.open or self.layout.cut(len(self.tokens)) < len(self.tokens):
            super().plan_next()
        else:
            self._plan_next_token(self.opened, 0.0, self.layout)


@dataclass(frozen=True, kw_only=True)
class Pipelined(BlockDiffusion):
    """D2F: a bidirectional model, tuned so that its prompt is one block and several later blocks fill at once."""

    aligned_to_prompt: bool = True

    pipelines = True

    def layout_after(self, prompt_length: int, params: SamplingParams) -> Layout:
        prompt = Span(0, prompt_length, max_anchor=prompt_length)
        return replace(super().layout_after(prompt_length, params), spans=(prompt,))

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return PipelinedDecoder(request, self, max_model_len)


class PipelinedDecoder(BlockDecoder):
    """With shifted logits, the last finished row runs again in each step, since it predicts the first open one."""

    def __init__(self, request: SampleRequest, scheme: Pipelined, max_model_len: int) -> None:
        super().__init__(request, scheme, max_model_len)
        prompt, size = self.generated[0], self.layout.block
        window = min(size * self.max_open, len(self.generated))
        self.min_rows = min(max(prompt, size) + window, self.max_length) if scheme.shift else window

    def _window_start(self) -> int:
        return super()._window_start() - self.scheme.shift
