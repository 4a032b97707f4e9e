"""DMax: every step rewrites a block's tokens, and feeds each back as a mix of itself and the mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Lack, Step
from unmask.decoders.block import BlockDecoder, BlockDiffusion
from unmask.decoders.plan import Insert, RowMode
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest

SURE = 0.9  # a full block ends once every confidence in it is at least this


@dataclass(frozen=True, kw_only=True)
class SoftTokens(BlockDiffusion):
    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        resolved = super().with_defaults(params)
        return replace(resolved, edit_threshold=0.0, max_edit_steps=min(resolved.block_size or 1, 4096))

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        reason = "DMax rewrites every token of one whole block in each step"
        yield Lack(["edit_threshold", "max_edit_steps", "max_open_blocks", "sub_block_size"], reason)
        if params.commit == "refine":
            yield Lack(["commit"], reason)
        yield Lack(["return_trajectory"], "DMax's steps also see the last step's confidences, which writes do not show")
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return SoftTokenDecoder(request, self, max_model_len)


class SoftTokenDecoder(BlockDecoder):
    """Denoises blocks whose written tokens are *soft*: the less sure the last step was of one, the more it is a mask.

    A block with no masks ends when a step changes nothing, when all its tokens are sure, or once it has had a step for
    each position. It then runs once more with plain tokens, so the KV that is kept depends only on token ids.
    """

    def __init__(self, request: SampleRequest, scheme: SoftTokens, max_model_len: int) -> None:
        self._block_steps = 0
        self._confidence: dict[tuple[int, int], float] = {}  # of the last step's proposals, by position and token
        super().__init__(request, scheme, max_model_len)

    def write(self, step: Step, first: int) -> None:
        super().write(step, first)
        block, output, own = self.open[0], step.output, step.proposals(first, first + 1)
        proposals = zip(output.batch.positions[own].tolist(), output.tokens[own].tolist(), strict=True)
        self._confidence = dict(zip(proposals, output.confidence[own].tolist(), strict=True))
        self._block_steps += 1
        if not block.masks and (self._block_steps >= self.layout.block or min(self._confidence.values()) >= SURE):
            block.edit_steps_left, block.done = 0, True

    def plan_next(self) -> None:
        if not self.open:
            self._block_steps = 0
        super().plan_next()
        if written := self.open[0].editable:
            # A token that was not the last proposal, such as one that a grammar forced, stays plain.
            doubts = {at: 1 - self._confidence.get((at, self.tokens[at]), 1.0) for at in written}
            start, end = written[0], written[-1] + 1
            shares = torch.tensor([[doubts.get(position, 0.0)] for position in range(start, end)])
            self.plan = self.plan._replace(inserts=[Insert(start, end, RowMode.SOFT, shares)])
        elif self.plan.inserts:
            self.plan = self.plan._replace(inserts=())
