"""D2F: a bidirectional model, tuned so that its prompt is one block and several of the blocks after it fill at once."""

from dataclasses import dataclass, replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder
from unmask.decoders.block import BlockDecoder, BlockDiffusion
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest
from unmask.scheduler.layout import Layout, Span


@dataclass(frozen=True, kw_only=True)
class Pipelined(BlockDiffusion):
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
        self.min_rows = min(max(prompt, size) + window, self.max_length) if scheme.shift else max(prompt, window)

    def _open_next(self) -> None:
        super()._open_next()
        self.shareable = self.window_start = self.window_start - self.scheme.shift
