"""Token-by-token generation: blocks of one, each predicted by the row before it."""

from collections.abc import Iterator
from dataclasses import dataclass

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import DECODING, Decoder, Lack, Scheme, Step, output_positions
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest


class AutoregressiveDecoder(Decoder):
    in_order = True

    def __init__(self, request: SampleRequest, generated: range) -> None:
        super().__init__(request, generated)
        self.max_length = generated.stop - 1  # the last token is never run
        self.plan_next()

    def write(self, step: Step, first: int) -> None:
        self._take_next_token(step, first)
        self.denoising_steps += 1

    def plan_next(self) -> None:
        self._plan_next_token(self.settled, self.request.params.temperature or 0.0)


@dataclass(frozen=True, kw_only=True)
class Autoregressive(Scheme):
    settings = frozenset({"prompt_logprobs"})

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        yield Lack(beyond_one_token(params), "this model is autoregressive, and writes one token a step")

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return AutoregressiveDecoder(request, output_positions(request, max_model_len))


def beyond_one_token(params: SamplingParams) -> frozenset[str]:
    """The decoding settings that ask for anything but one token a step, from left to right."""
    sizes = ("block_size", "sub_block_size", "steps", "min_tokens_per_step")
    met = [name for name in sizes if getattr(params, name) == 1]
    if params.commit in ("left_to_right", "static"):
        met.append("commit")
    return DECODING - {"prompt_logprobs", *met}
