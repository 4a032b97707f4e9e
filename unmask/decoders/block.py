"""Block diffusion: blocks are denoised left to right under block-causal attention, and finished ones stay cached."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Step, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Lack
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout


@dataclass(frozen=True, kw_only=True)
class BlockDiffusion(MaskedScheme):
    # False: the grid starts at position 0, the prompt's tail shares the first block, and the last block is whole.
    # True: the grid starts at the prompt's end, and the last block is cut to the tokens still wanted.
    aligned_to_prompt: bool = False
    routing_block: int = 1  # consecutive positions whose experts are picked together

    pipelines: ClassVar[bool] = False  # a block can start before the one before it is finished, even with a shift

    def layout_after(self, prompt_length: int, params: SamplingParams) -> Layout:
        size = params.block_size or 1
        return Layout(size, -prompt_length % size if self.aligned_to_prompt else 0, grain=self.routing_block)

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        if self.shift and not self.pipelines:
            yield Lack(
                ["max_open_blocks"], "this model takes each block's first token from the finished block before it"
            )
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return (ShiftedBlockDecoder if self.shift else BlockDecoder)(request, self, max_model_len)


class BlockDecoder(MaskedDecoder):
    """A finished block only moves `shareable`.

    Its rows are then still past the request's final KV, so they run once more, on their last tokens, in the forward
    that starts the next block.
    """

    def __init__(self, request: SampleRequest, scheme: BlockDiffusion, max_model_len: int) -> None:
        generated = output_positions(request, max_model_len)
        super().__init__(request, generated, scheme)
        size = self.params.block_size or 1
        self._cuts_last_block = scheme.aligned_to_prompt
        self.layout = scheme.layout_after(generated.start, self.params)
        end = generated.stop if scheme.aligned_to_prompt else self.layout.reach(generated[-1])
        self.max_length = min(end, max_model_len)
        self.min_rows = min(size * self.max_open, self.max_length)
        self._fills_in_turn = (
            self.max_open == 1
            and self.params.edit_threshold is None
            and self.params.commit != "refine"
            and not self.constraint
        )
        self._masks: list[int] = []  # of the open block, while only its last one can change the plan or end the answer
        self._plan()

    def write_ahead(self, step: Step, first: int) -> bool:
        tokens, writes = self.tokens, step.writes[first]
        if len(writes) >= len(self._masks) or not self.request.stop_ids.isdisjoint(writes.values()):
            self._masks = []
            return False
        for position, token in writes.items():
            tokens[position] = token
        return True

    def max_tokens_within(self, length: int) -> int:
        return (length if self._cuts_last_block else self.layout.cut(length)) - self.generated[0]

    def _open_next(self) -> None:
        if not self.open or (len(self.open) < self.max_open and self._may_open_another()):
            first = len(self.tokens)
            end = min(self.layout.reach(first), self.max_length)
            self.tokens += [self.scheme.mask_id] * (end - first)
            self._open(range(self.layout.cut(first), end), range(first, end))
            self._masks = self.open[0].masks if self._fills_in_turn and end <= self.generated[-1] + 1 else []
        self.shareable = self.window_start = self.open[0].positions[0]

    def _may_open_another(self) -> bool:
        return (
            len(self.tokens) < self.max_length
            and self.open[-1].progress >= (self.params.open_block_threshold or 0)
            and self.request.stop_ids.isdisjoint(self.draft())
        )


class ShiftedBlockDecoder(BlockDecoder):
    """The row before a position predicts it, so a block's first token is not denoised.

    It is the best token at the last row of the forward that stores the block before.
    """

    def advance(self, step: Step, first: int) -> None:
        if self.open:
            return super().advance(step, first)
        self._take_next_token(step, first)
        self._append_forced(self.denoising_steps)
        if self.settled < len(self.generated):
            self._plan()

    def _plan(self) -> None:
        position = len(self.tokens)
        if self.open or self.layout.cut(position) < position:
            return super()._plan()
        self._plan_next_token()
        self.blocks = [OpenBlock(self.request, self.opened, temperature=0.0, candidates=[position], certain=True)]
