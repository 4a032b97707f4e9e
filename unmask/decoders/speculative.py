"""Self-speculation: one denoising forward drafts a block, and one causal forward keeps what it agrees with."""

from unmask.decoders.base import Decoder, Step
from unmask.decoders.inserts import Insert, RowMode
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.scheduler.layout import Layout, Span


def draw_by_position(request: SampleRequest) -> None:
    """Makes a token's draw the same in whichever forward it is made. A grammar that rejects one gets another."""
    request.draw_step = int(bool(request.constraint and request.constraint.guided))


def longest_with_seeds(generated: range, size: int, max_model_len: int) -> int:
    """A block is never shortened to the length limit, and the last one can start just before the last token."""
    return min(generated.stop - 2 + size, max_model_len)


def lay_block(decoder: Decoder, size: int, mask_id: int) -> range:
    """Plans to denoise a block that starts with the last token, the seed. Returns its positions."""
    seed = len(decoder.tokens) - 1
    end = min(seed + size, decoder.max_length)
    decoder.tokens += [mask_id] * (end - seed - 1)
    decoder.layout = Layout(spans=(Span(seed, end, max_anchor=end),))
    decoder.shareable = decoder.window_start = seed
    decoder.reusable = decoder.request.shift = 0
    return range(seed, end)


class SpeculativeDecoder(Decoder):
    """Every token of the output is a causal forward's, after final tokens only, so it is the autoregressive one."""

    def __init__(self, request: SampleRequest, generated: range, mask_id: int, max_model_len: int) -> None:
        super().__init__(request, generated)
        self._size, self._mask_id = request.params.block_size or 1, mask_id
        self.max_length = longest_with_seeds(generated, self._size, max_model_len)
        self.min_rows = min(self._size, self.max_length)
        self._masks = 0  # of the block that is being drafted
        self._plan_verify()

    def advance(self, step: Step, first: int) -> None:
        if self._masks:
            self.tokens[-self._masks :] = step.writes[first].values()
            self._plan_verify()
        else:
            if len(self.tokens) > self.generated[self.settled]:
                self._accept(list(step.writes[first].values()))
            else:
                self._take_next_token(step, first)
            self._append_forced(self.denoising_steps, in_order=True)
            if self.settled < len(self.generated):
                self._plan_round()
        self.denoising_steps += 1

    def draft(self) -> list[int | None]:
        drafts = self.tokens[self.generated[0] + self.settled : self.generated[-1] + 1]
        return [None] * len(drafts) if self._masks else [*drafts]

    def _accept(self, verdicts: list[int]) -> None:
        """Settles the verdicts up to the first that differs from its draft."""
        start, constraint = self.generated[self.settled], self.constraint
        drafts, self.tokens[start:] = self.tokens[start:], []
        accepted = next((i for i, draft in enumerate(drafts) if draft != verdicts[i]), len(drafts))
        self.accepted_drafts += accepted
        self.rejected_drafts += len(drafts) - accepted
        for token in verdicts[: min(accepted + 1, len(self.generated) - self.settled)]:
            if constraint and not constraint.read([token]):
                return
            self._append(token, self.denoising_steps)
            if constraint and (constraint.forced() or constraint.guided):
                return

    def _plan_round(self) -> None:
        """A grammar masks one row a step, so once it guides the answer a draft could not be verified."""
        if self._size == 1 or (self.constraint and self.constraint.guided):
            return self._plan_verify()
        positions = lay_block(self, self._size, self._mask_id)
        self._masks = len(positions) - 1
        self.inserts = [Insert(positions.start, positions.stop, RowMode.DRAFT)]
        self._ask(positions[1:])

    def _plan_verify(self) -> None:
        seed, end = self.generated[self.settled] - 1, len(self.tokens)
        self.layout, self.inserts, self._masks, self.request.shift = Layout(), [], 0, 1
        self.shareable = self.window_start = seed
        # The accepted drafts' KV is final. Text that a grammar forces could take the place of the others.
        self.reusable = 0 if self.constraint else end
        self._ask(range(seed + 1, end + 1))

    def _ask(self, positions: range) -> None:
        draw_by_position(self.request)  # a draft and its verdict share their draw, so they agree more often
        temperature = self.request.params.temperature or 0.0
        self.blocks = [OpenBlock(self.request, self.settled, temperature, candidates=list(positions), certain=True)]
