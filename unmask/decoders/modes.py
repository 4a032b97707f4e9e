"""A model whose stored KV is token-causal, and which can also denoise a block. A request picks one of three modes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.autoregressive import AutoregressiveDecoder, beyond_one_token
from unmask.decoders.base import Decoder, Step, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import Lack
from unmask.decoders.speculative import SpeculativeDecoder, draw_by_position, lay_block, longest_with_seeds
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout


@dataclass(frozen=True, kw_only=True)
class ThreeModes(MaskedScheme):
    settings = MaskedScheme.settings | {"mode", "prompt_logprobs"}

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        resolved = super().with_defaults(params)
        return resolved if resolved.mode == "diffusion" else replace(resolved, commit=params.commit or "left_to_right")

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        yield Lack(["max_open_blocks"], "this model takes each block's first token from the finished block before it")
        if params.mode == "diffusion":
            yield from super().lacks(params)
            return
        unused = beyond_one_token(params) - {"mode"}
        if params.mode == "self_speculation":
            unused -= {"block_size"}  # it is the number of tokens drafted
            # These depend on the tokens around a position, which differ for each of the positions verified together.
            reason = "self-speculation verifies several positions at once; use mode='autoregressive'"
            yield Lack(settings_in("penalty") | {"bad_words"}, reason, ("mode",))
        yield Lack(unused, f"mode={params.mode!r} has no use for it", ("mode",))

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        generated = output_positions(request, max_model_len)
        if request.params.mode == "autoregressive":
            return _Autoregressive(request, generated)
        if request.params.mode == "self_speculation":
            return SpeculativeDecoder(request, generated, self.mask_id, max_model_len)
        return SeededBlockDecoder(request, generated, self, max_model_len)


class _Autoregressive(AutoregressiveDecoder):
    def _plan(self) -> None:
        super()._plan()
        draw_by_position(self.request)


class SeededBlockDecoder(MaskedDecoder):
    """A causal forward stores what is finished and predicts the next block's first token, its seed.

    The block's own rows then see each other and predict their own positions, so their KV is never kept.
    """

    def __init__(self, request: SampleRequest, generated: range, scheme: ThreeModes, max_model_len: int) -> None:
        super().__init__(request, generated, scheme)
        self._size = self.params.block_size or 1
        self._has_seed = False
        self.max_length = longest_with_seeds(generated, self._size, max_model_len)
        self.min_rows = min(self._size, self.max_length)
        self._plan()

    def advance(self, step: Step, first: int) -> None:
        if self.open:
            return super().advance(step, first)
        before = self.settled
        self._take_next_token(step, first)
        self._append_forced(self.denoising_steps)
        self._has_seed = self.settled > before and self._size > 1
        if self.settled < len(self.generated):
            self._plan()

    def _plan(self) -> None:
        if self.open or self._has_seed:
            return super()._plan()
        self.layout, self.request.shift = Layout(), 1
        self._plan_next_token()
        temperature = self.params.temperature or 0.0
        self.blocks = [OpenBlock(self.request, self.opened, temperature, candidates=[len(self.tokens)], certain=True)]

    def _open_next(self) -> None:
        if self._has_seed:
            self._has_seed = False
            positions = lay_block(self, self._size, self.scheme.mask_id)
            self._open(positions, positions[1:])
