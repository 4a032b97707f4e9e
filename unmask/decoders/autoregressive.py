"""Token-by-token generation: blocks of one, each predicted by the row before it."""

from dataclasses import dataclass

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import COMMON, Decoder, Scheme, Step, output_positions
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import OpenBlock, SampleRequest


class AutoregressiveDecoder(Decoder):
    def __init__(self, request: SampleRequest, generated: range) -> None:
        super().__init__(request, generated)
        request.shift = 1
        self.max_length = generated.stop - 1  # the last token is never run
        self.blocks = [OpenBlock(request, 0, request.params.temperature or 0.0, certain=True)]
        self._plan()

    def advance(self, step: Step, first: int) -> None:
        self._take_next_token(step, first)
        if self.constraint:
            self._append_forced(self.denoising_steps, in_order=True)
        self.denoising_steps += 1
        self._plan()

    def _plan(self) -> None:
        self._plan_next_token()
        self.blocks[0].index = self.settled
        self.blocks[0].candidates = [len(self.tokens)]


@dataclass(frozen=True, kw_only=True)
class Autoregressive(Scheme):
    def why_unsupported(self, name: str, params: SamplingParams) -> str | None:
        if suits_one_token_steps(name, params):
            return None
        return "this model is autoregressive, and writes one token a step"

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return AutoregressiveDecoder(request, output_positions(request, max_model_len))


def suits_one_token_steps(name: str, params: SamplingParams) -> bool:
    """Whether the setting applies, or asks for what is so already."""
    if name in ("block_size", "sub_block_size", "steps", "min_tokens_per_step"):
        return bool(getattr(params, name) == 1)
    if name == "commit":
        return params.commit in ("left_to_right", "static")
    return name in COMMON or name == "prompt_logprobs"
