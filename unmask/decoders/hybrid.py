"""Hybrid reasoning: thoughts are denoised in blocks, and the answer follows token by token.

Outside the blocks attention is causal. A masked row predicts its own position, and any other row the next one.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from unmask.config.sampling import NEUTRAL, SamplingParams, settings_in
from unmask.config.tags import Thinking
from unmask.decoders.base import CAUSAL, DEFAULT_MAX_TOKENS, Decoder, Lack, Step, output_positions
from unmask.decoders.bidirectional import seen_whole
from unmask.decoders.masked import MaskedDecoder, MaskedScheme
from unmask.decoders.prompt import Prompt
from unmask.errors import ContextLengthError
from unmask.sampler.batch import SampleRequest
from unmask.sampler.random import Stream, uniform
from unmask.scheduler.layout import Layout, Span

MAX_THOUGHTS = 48
MAX_SLOTS = 40
ANSWER_ROOM = 8  # positions of the context that thoughts leave free
# Thoughts are sampled without these settings.
FOR_THE_ANSWER = settings_in("ban", "penalty", "draw") - {"temperature", "top_k", "bad_words"}


@dataclass(frozen=True, kw_only=True)
class Hybrid(MaskedScheme):
    block_sizes: tuple[int, ...]
    size_ids: Mapping[int, int]  # the token that announces each size; none if thoughts fill slots of a fixed size
    think_id: int
    end_id: int
    padding_id: int
    bidirectional_prompt: bool

    thinks_in_blocks = True

    settings = MaskedScheme.settings | {"block_size_weights"}

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        if params.block_size_weights:
            yield Lack(["block_size"], "block_size_weights already gives the sizes", ("block_size_weights",))
        if thinks(params):
            yield Lack(["block_size_weights"], "it is for thinking=False", ("thinking",))
            yield Lack(["logprobs"], "some tokens of a thinking turn are not proposed by the model", ("thinking",))
            if self.size_ids:
                yield Lack(["block_size"], "this model picks the size of each thought", ("thinking",))
        yield Lack(["return_trajectory"], "this model lays out its own blocks, which writes do not show")
        reason = "in this model a row that is not masked predicts the next token, so blocks only fill, one at a time"
        yield Lack(["edit_threshold", "max_open_blocks"], reason)
        if params.commit == "refine":
            yield Lack(["commit"], reason)
        yield from super().lacks(params)

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return (ReasoningDecoder if thinks(request.params) else ContinuingDecoder)(request, self, max_model_len)


def thinks(params: SamplingParams) -> bool:
    return not params.block_size_weights if params.thinking is None else params.thinking


class _FloatingBlocks(MaskedDecoder):
    """Masked blocks that lie on no grid: each starts right after the last token."""

    def __init__(self, request: SampleRequest, generated: range, scheme: Hybrid, largest: int) -> None:
        super().__init__(request, generated, scheme)
        self.min_rows = largest
        self.layout = seen_whole(generated.start) if scheme.bidirectional_prompt else CAUSAL

    def _lay(self, size: int) -> range:
        """Opens a block of masks after the last token, and returns its positions."""
        positions = range(len(self.tokens), len(self.tokens) + size)
        self.tokens += [self.scheme.mask_id] * size
        self.layout = Layout(spans=(*self.layout.spans, Span(positions.start, positions.stop, positions.stop)))
        self._open(positions, positions)
        return positions


class ContinuingDecoder(_FloatingBlocks):
    """Plain continuation, in blocks whose sizes are drawn by the request's seed."""

    def __init__(self, request: SampleRequest, scheme: Hybrid, max_model_len: int) -> None:
        params, generated = request.params, output_positions(request, max_model_len)
        evenly = dict.fromkeys([params.block_size] if params.block_size else scheme.block_sizes, 1.0)
        weights = sorted((size, weight) for size, weight in (params.block_size_weights or evenly).items() if weight)
        self._sizes = [size for size, _ in weights]
        self._edges = list(accumulate(weight for _, weight in weights))
        super().__init__(request, generated, scheme, min(self._sizes[-1], max_model_len - generated.start))
        self.max_length = min(generated.stop + self._sizes[-1] - 1, max_model_len)
        self.plan_next()

    def _open_next(self) -> None:
        if not self.open:
            draw = uniform(self.request.seed, len(self.tokens), 0, Stream.BLOCK_SIZE).item() * self._edges[-1]
            size = self._sizes[bisect_right(self._edges[:-1], draw)]  # rounding can put the draw on the last edge
            self._lay(min(size, self.max_length - len(self.tokens)))


class ReasoningDecoder(_FloatingBlocks):
    """The output is the think token, the thoughts with their size tokens, the end of thinking, and the answer."""

    scheme: Hybrid
    in_order = True  # in the answer, which is all that a grammar applies to

    def __init__(self, request: SampleRequest, scheme: Hybrid, max_model_len: int) -> None:
        params, start = request.params, len(request.tokens)
        if start + 3 > max_model_len:
            message = f"This model's maximum context length is {max_model_len} tokens, and the prompt has {start}"
            raise ContextLengthError("prompt", f"{message}: that leaves no room to open and close a thought and answer")
        self._slot = params.block_size or scheme.block_sizes[0]
        largest = max(scheme.block_sizes) if scheme.size_ids else self._slot
        longest = 2 + (MAX_THOUGHTS * (1 + largest) if scheme.size_ids else MAX_SLOTS * largest)
        self._answer_limit = params.max_tokens or DEFAULT_MAX_TOKENS
        self._answer_params = replace(params, commit="left_to_right")
        request.params = replace(params, **{name: getattr(NEUTRAL, name) for name in FOR_THE_ANSWER})
        end = min(start + longest + self._answer_limit, max_model_len)
        super().__init__(request, range(start, end), scheme, min(largest, end - start))
        self.max_length = end
        self._context = max_model_len
        self.thoughts: list[range] = []
        self._reported = 0  # of the thoughts
        request.thought_end = None
        self.ended_itself = False
        self.append(scheme.think_id, 0)
        self.plan_next()

    def write(self, step: Step, first: int) -> None:
        if self.open:
            super().write(step, first)
        elif self.request.thought_end is None:
            choices = self.plan.blocks[0].choices[0]
            logits = step.output.choice_logits[step.output.batch.starts[first], : len(choices)]
            self._choose(choices[int(logits.argmax())])
        else:
            self._take_next_token(step, first)
            self.denoising_steps += 1

    def plan_next(self) -> None:
        if not self.open and self.request.thought_end is None:
            self._after_thought()
        if self.open:
            return super().plan_next()
        # The row before gives the next token, so this forward also stores the thought that has just finished.
        self._plan_next_token(self.opened, self.params.temperature or 0.0, self.layout)
        if self.request.thought_end is None:
            self.plan.blocks[0].choices = [sorted([*self.scheme.size_ids.values(), self.scheme.end_id])]

    def new_thoughts(self) -> Thinking:
        start, end = self.generated[0], self.request.thought_end
        thinking = Thinking(self.settled if end is None else end - start, [])
        for thought in self.thoughts[self._reported :]:
            if thought.stop <= start + self.settled:
                thinking.finished.append((len(thought), self._thought_ids(thought)))
            else:
                thinking.open = len(thought), self._thought_ids(thought)
        self._reported += len(thinking.finished)
        return thinking

    def _thought_ids(self, thought: range) -> list[int]:
        """The settled tokens of a thought's text, without its padding."""
        ids = self.tokens[thought.start : min(thought.stop, self.generated[0] + self.settled)]
        if not self.scheme.size_ids and self.scheme.end_id in ids:
            ids = ids[: ids.index(self.scheme.end_id)]
        return [token for token in ids if token != self.scheme.padding_id]

    def output_fields(self) -> dict[str, Any]:
        return {"thinking_ended_itself": None if self.request.thought_end is None else self.ended_itself}

    @property
    def most_steps(self) -> int:
        """Steps for thoughts do not count, unless `block_size` has made them larger than the model's own."""
        return self._answer_limit + MAX_SLOTS * max(self._slot - self.scheme.block_sizes[0], 0)

    def _after_thought(self) -> None:
        if self.scheme.size_ids:
            if len(self.thoughts) == MAX_THOUGHTS:
                self._close()
        elif self.thoughts and self.scheme.end_id in self.tokens[self.thoughts[-1].start :]:
            self.ended_itself = True
            self._begin_answer()
        elif len(self.thoughts) < MAX_SLOTS and self._fits(self._slot):
            self.thoughts.append(self._lay(self._slot))
        else:
            self._close()

    def _choose(self, token: int) -> None:
        size = next((size for size, own in self.scheme.size_ids.items() if own == token), None)
        if size and self._fits(1 + size):
            self.append(token, self.denoising_steps)
            self.thoughts.append(self._lay(size))
        else:
            self.ended_itself = size is None
            self._close()

    def _fits(self, length: int) -> bool:
        return len(self.tokens) + length + ANSWER_ROOM <= self._context

    def _close(self) -> None:
        self.append(self.scheme.end_id, self.denoising_steps)
        self._begin_answer()

    def _begin_answer(self) -> None:
        request, end = self.request, min(len(self.tokens) + self._answer_limit, self._context)
        self.generated = request.generated = range(self.generated[0], end)
        request.thought_end, request.params, request.has_new_params = len(self.tokens), self._answer_params, True
