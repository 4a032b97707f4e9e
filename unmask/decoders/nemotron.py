"""Nemotron-Labs-Diffusion stores causal KV, and can also denoise a block. A request picks one of three modes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from unmask.config.sampling import SamplingParams, settings_in
from unmask.decoders.autoregressive import beyond_one_token
from unmask.decoders.base import CAUSAL, Decoder, Lack, Step, output_positions
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.plan import Insert, Plan, RowMode
from unmask.decoders.prompt import Prompt
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout, Span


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
            yield Lack(
                ["return_trajectory"], "self-speculation takes drafts back; use mode='autoregressive'", ("mode",)
            )
        yield Lack(unused, f"mode={params.mode!r} has no use for it", ("mode",))

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        generated = output_positions(request, max_model_len)
        if (mode := request.params.mode) != "diffusion":  # Without drafts, self-speculation is plainly autoregressive.
            size = request.params.block_size or 1 if mode == "self_speculation" else 1
            return SpeculativeDecoder(request, generated, self.mask_id, size, max_model_len)
        return SeededBlockDecoder(request, generated, self, max_model_len)


class SeededBlockDecoder(MaskedDecoder):
    """A causal forward stores what is finished and predicts the next block's first token, its *seed*.

    The block's own rows then see each other and predict their own positions, so their KV is never kept.
    """

    def __init__(self, request: SampleRequest, generated: range, scheme: ThreeModes, max_model_len: int) -> None:
        super().__init__(request, generated, scheme)
        self._size = self.params.block_size or 1
        self._seed_at: int | None = None  # the position of the seed that the plan asks for
        self.max_length = _longest_with_seeds(generated, self._size, max_model_len)
        self.min_rows = min(self._size, self.max_length)
        self.plan_next()

    def plan_next(self) -> None:
        if self._size > 1 and self._seed_at is not None and self._seed_at < len(self.tokens):
            positions, self.layout = _lay_block(self, self._size, self.scheme.mask_id)
            self._open(positions, positions[1:])
        if self.open:
            self._seed_at = None
            super().plan_next()
        else:
            self._seed_at = len(self.tokens)
            self._plan_next_token(self.opened, self.params.temperature or 0.0)


class SpeculativeDecoder(Decoder):
    """Self-speculation: one denoising forward drafts a block, and one causal forward keeps what it agrees with.

    Every token of the output comes from a causal forward over final tokens, so the output is the autoregressive one.
    """

    in_order = True

    def __init__(self, request: SampleRequest, generated: range, mask_id: int, size: int, max_model_len: int) -> None:
        super().__init__(request, generated)
        self._size, self._mask_id = size, mask_id
        self.max_length = _longest_with_seeds(generated, self._size, max_model_len)
        self.min_rows = min(self._size, self.max_length)
        self._masks = 0  # of the block that is being drafted
        self._accepted = self._rejected = 0
        self._plan_verify()

    def write(self, step: Step, first: int) -> None:
        tokens = list(step.writes[first].values())
        if self._masks:
            self.tokens[-self._masks :], self._masks = tokens, 0
        else:
            self._accept(tokens)
        self.denoising_steps += 1

    def plan_next(self) -> None:
        # A grammar masks one row a step, so once it guides the answer a draft could not be verified.
        if self.has_draft or self._size == 1 or self.request.guided:
            return self._plan_verify()
        positions, layout = _lay_block(self, self._size, self._mask_id)
        seed, self._masks = positions.start, len(positions) - 1
        inserts = [Insert(seed, positions.stop, RowMode.DRAFT)]
        self.plan = Plan(self.tokens, layout, seed, seed, [self._block_for(positions[1:])], inserts=inserts)

    @property
    def has_draft(self) -> bool:
        return len(self.tokens) > self.generated[0] + self.settled

    def draft(self) -> list[int | None]:
        drafts = self.tokens[self.generated[0] + self.settled : len(self.tokens) - self._masks]
        return [*drafts, *[None] * self._masks][: len(self.generated) - self.settled]

    def output_fields(self) -> dict[str, Any]:
        return {"accepted_drafts": self._accepted, "rejected_drafts": self._rejected}

    def _accept(self, verdicts: list[int]) -> None:
        """Settles the causal forward's tokens, up to the first that differs from its draft."""
        start = self.generated[self.settled]
        drafts, self.tokens[start:] = self.tokens[start:], []
        accepted = next((i for i, draft in enumerate(drafts) if draft != verdicts[i]), len(drafts))
        self._accepted += accepted
        self._rejected += len(drafts) - accepted
        for token in verdicts[: min(accepted + 1, len(self.generated) - self.settled)]:
            self.append(token, self.denoising_steps)

    def _plan_verify(self) -> None:
        """Plans the causal forward. It keeps its KV, since that of the accepted drafts is final."""
        seed, end = self.generated[self.settled] - 1, len(self.tokens)
        blocks = [self._block_for(range(seed + 1, end + 1))]
        self.plan = Plan(self.tokens, CAUSAL, seed, seed, blocks, shift=1, reusable=end)

    def _block_for(self, positions: range) -> OpenBlock:
        # A token's draw is the same in any forward, so that a draft and its verdict agree more often. After a grammar
        # has rejected one, there is another.
        self.request.draw_step = int(self.request.guided)
        temperature = self.request.params.temperature or 0.0
        return OpenBlock(self.request, self.settled, temperature, candidates=list(positions), certain=True)


def _longest_with_seeds(generated: range, size: int, max_model_len: int) -> int:
    """The longest that the tokens can get. The last block is whole, and can start just before the last token."""
    return min(generated.stop - 2 + size, max_model_len)


def _lay_block(decoder: Decoder, size: int, mask_id: int) -> tuple[range, Layout]:
    """Adds the masks of a block that starts with the last token. Returns its positions, and the layout for it."""
    seed = len(decoder.tokens) - 1
    end = min(seed + size, decoder.max_length)
    decoder.tokens += [mask_id] * (end - seed - 1)
    return range(seed, end), Layout(spans=(Span(seed, end, max_anchor=end),))
