"""Block diffusion: blocks are denoised left to right under block-causal attention, and finished ones stay cached."""

from dataclasses import dataclass

from unmask.decoders.base import Decoder, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest
from unmask.scheduler.layout import Layout


@dataclass(frozen=True, kw_only=True)
class BlockDiffusion(MaskedScheme):
    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return BlockDecoder(request, self, max_model_len)


class BlockDecoder(MaskedDecoder):
    """Blocks lie on a grid from position 0, so the prompt's tail shares the first one.

    A finished block only moves `frozen`. Its rows are then still past the request's final KV, so they run once more,
    on their last tokens, in the forward that starts the next block.
    """

    def __init__(self, request: SampleRequest, scheme: BlockDiffusion, max_model_len: int) -> None:
        generated = output_positions(request, max_model_len)
        super().__init__(request, generated, scheme)
        assert self.params.block_size
        self.layout = Layout(self.params.block_size)
        self.max_length = min(self.layout.reach(generated[-1]), max_model_len)
        self.min_rows = min(self.layout.block, self.max_length)
        self._plan()

    def _open_next(self) -> None:
        if not self.open:
            first = len(self.tokens)
            end = min(self.layout.reach(first), self.max_length)
            self.tokens += [self.scheme.mask_id] * (end - first)
            self._open(range(self.layout.cut(first), end), range(first, end))
        self.frozen = self.needed = self.open[0].positions[0]
