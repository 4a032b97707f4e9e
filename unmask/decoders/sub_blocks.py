"""Fast-dLLM v2's block cache: most steps run one sub-block, and reuse the stale KV of the rest of its block."""

from collections.abc import Iterator
from dataclasses import dataclass

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Lack
from unmask.decoders.block import BlockDiffusion, ShiftedBlockDecoder
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest


@dataclass(frozen=True, kw_only=True)
class CachedSubBlocks(BlockDiffusion):
    """Block diffusion with shifted logits, which offers approximate_cache="dual"."""

    shift: int = 1

    caches = ("dual",)

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        if params.commit == "refine" or params.edit_threshold is not None:
            reason = "edits and 'refine' need the whole block in every step, and a cached step runs one sub-block"
            yield Lack(["approximate_cache"], reason, ("commit", "edit_threshold"))
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        if request.params.approximate_cache:
            return CachedSubBlockDecoder(request, self, max_model_len)
        return super().start(request, prompt, max_model_len)


class CachedSubBlockDecoder(ShiftedBlockDecoder):
    """A *refresh* runs the whole block. Each sub-block starts with one, and has more while its first token is masked.

    That token is predicted by the row before the sub-block. Once it is written, only the sub-block runs. The stale KV
    lasts only while its block is open, since a finished block runs once more like any other.
    """

    keeps_plan = False
    _refreshed = range(0)  # the sub-block of the last refresh
    _refresh: Plan  # with its own copy of the tokens and no proposals, so that it can run again after a preemption

    def plan_next(self) -> None:
        super().plan_next()
        if not self.open:
            return
        block = self.open[0]
        start, first_mask, size = block.positions[0], block.masks[0], self.params.sub_block_size or block.size
        edge = first_mask - (first_mask - start) % size
        sub_block = range(edge, min(edge + size, len(self.tokens)))
        self.plan = Plan(self.tokens, self.layout, start, start, [block], shift=1)
        if sub_block == self._refreshed and first_mask > edge:
            self.plan = self.plan._replace(rows=list(sub_block), if_preempted=self._refresh)
        else:
            self._refreshed, self._refresh = sub_block, self.plan._replace(tokens=self.tokens.copy(), blocks=())
