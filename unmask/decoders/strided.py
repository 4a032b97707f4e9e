"""I-DLM's strided decoding: one causal forward verifies the last drafts, and its masks propose the next ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from unmask.config.sampling import NEUTRAL, SamplingParams, settings_in
from unmask.decoders.autoregressive import Autoregressive, beyond_one_token
from unmask.decoders.base import Decoder, Lack, Step, output_positions
from unmask.decoders.nemotron import SpeculativeDecoder
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import SampleRequest

# Penalties and bad words depend on the tokens before a position, which differ for each of the positions that are
# verified together. A trajectory cannot show a draft that is taken back.
ONE_AT_A_TIME = settings_in("penalty") | {"bad_words", "return_trajectory"}


@dataclass(frozen=True, kw_only=True)
class Strided(Autoregressive):
    """`block_size` is the stride: the most tokens that one forward settles. It never changes the answer."""

    settings = Autoregressive.settings | {"block_size"}

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        yield Lack(beyond_one_token(params) - {"block_size"}, "this model gives exactly its autoregressive tokens")

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        params = request.params
        one_at_a_time = any(getattr(params, name) != getattr(NEUTRAL, name) for name in ONE_AT_A_TIME)
        stride = 1 if one_at_a_time else params.block_size or 1
        return StridedDecoder(request, output_positions(request, max_model_len), self.mask_id, stride)


class StridedDecoder(SpeculativeDecoder):
    """Each forward runs the last settled token, the drafts after it, and then stride - 1 masks.

    Every row predicts the position after its own. The masks' proposals become the next drafts only if all of this
    forward's drafts were right, since the masks saw them. The masks' KV is never kept.
    """

    def __init__(self, request: SampleRequest, generated: range, mask_id: int, stride: int) -> None:
        super().__init__(request, generated, mask_id, stride, generated.stop - 1)  # the last token is never run
        self.min_rows = min(2 * stride - 1, self.max_length)
        self._next_drafts: list[int] = []

    def write(self, step: Step, first: int) -> None:
        proposals = list(step.writes[first].values())
        verified, rejected_before = len(proposals) - self._masks, self._rejected
        del self.tokens[len(self.tokens) - self._masks :]
        self._accept(proposals[:verified])
        self._next_drafts = proposals[verified:] if self._rejected == rejected_before else []
        self._masks = 0
        self.denoising_steps += 1

    def plan_next(self) -> None:
        # A grammar masks one row a step, so once it guides the answer a draft could not be verified.
        if not self.request.guided:
            self.tokens += self._next_drafts[: self.max_length - len(self.tokens)]
            self._masks = min(self._size - 1, self.max_length - len(self.tokens))
            self.tokens += [self._mask_id] * self._masks
        self._plan_verify()
        self.plan = self.plan._replace(reusable=len(self.tokens) - self._masks)
