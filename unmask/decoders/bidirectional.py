"""Fully bidirectional denoising: every step runs the whole sequence, so no KV is ever final or shared."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask.decoders.base import Decoder, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError
from unmask.sampler.batch import SampleRequest
from unmask.sampler.params import SamplingParams
from unmask.scheduler.layout import Layout, Span


@dataclass(frozen=True, kw_only=True)
class Bidirectional(MaskedScheme):
    closing_id: int | None = None  # a masked LM's end-of-input token: if the prompt ends with it, the answer goes first

    infills = True

    def why_unsupported(self, name: str, params: SamplingParams) -> str | None:
        if name == "max_open_blocks":
            return "this model is fully bidirectional, and already runs all its blocks in every step"
        return super().why_unsupported(name, params)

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
        return BidirectionalDecoder(request, generated, self)


class BidirectionalDecoder(MaskedDecoder):
    """All masks are there from the first step. Blocks only limit the candidates; by default there is one."""

    def __init__(self, request: SampleRequest, generated: Sequence[int], scheme: Bidirectional) -> None:
        super().__init__(request, generated, scheme)
        self.max_length = self.min_rows = length = len(self.tokens)
        self.layout = Layout(spans=(Span(0, length, max_anchor=length),))
        self._plan()

    def _open_next(self) -> None:
        if not self.open:
            positions = self.generated[self.settled :][: self.params.block_size]
            self._open(positions, positions)
