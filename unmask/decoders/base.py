"""What the engine asks of every way of generating."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import NEUTRAL, SamplingParams, settings_in
from unmask.config.tags import Thinking
from unmask.decoders.plan import Plan
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError
from unmask.kernels.interface import Stat
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.output import SampleOutput
from unmask.scheduler.layout import Layout

DEFAULT_MAX_TOKENS = 256
CAUSAL = Layout()
WHO_HAS_CACHE = {
    "prefix": "fully bidirectional models",
    "dual": "fully bidirectional models and Fast-dLLM v2",
    "delayed": "block models whose masks are each predicted by their own row alone: "
    "SDAR, SDAR-MoE, LLaDA2.0, DreamReasoner, Stable-DiffCoder and Tiny-A2D bd3lm",
}
DECODING = settings_in("decoder", "commit")  # a scheme has only those of these that it names


@dataclass(frozen=True, slots=True)
class Step:
    """What one forward has committed, for all its requests."""

    output: SampleOutput
    writes: list[dict[int, int]]  # for each block of the batch: {position: token}
    scores: NDArray[np.float32]  # for each proposal, the head's log-probabilities, if any request asks for them
    faults: dict[str, str]  # the reason for each request that has to end
    spares: dict[int, int]  # by block: a token for an answer's first position, should its grammar reject the step's

    def proposals(self, first: int, last: int) -> slice:
        """The part of the output's arrays that belongs to the blocks [first, last)."""
        return slice(*self.output.batch.starts[[first, last]].tolist())

    def proposed(self, block: int) -> int:
        """The head's token at a block's first candidate, before any mixin changed it."""
        return int(self.output.stats[self.output.batch.starts[block], Stat.TOKEN])


class Decoder(ABC):
    """One answer's decoding state. It makes a `plan`, and the engine runs that and calls `advance` with the result.

    A token is *settled* once it can no longer change. Tokens settle from left to right.
    """

    plan: Plan
    max_length: int  # the most that len(tokens) can reach
    min_rows = 1  # the most rows that it may need in one forward. Its first plan's spans have to fit as well
    unconditional: Plan | None = None  # with classifier-free guidance, the sequence that runs beside it
    to_score: Sequence[int] = ()  # given tokens whose log-probabilities are wanted, one for each of `plan.scored`
    in_order = False  # it writes strictly from left to right, so text that a grammar forces can be appended at once

    def __init__(self, request: SampleRequest, generated: Sequence[int]) -> None:
        self.request = request
        self.tokens = request.tokens
        self.generated = request.generated = generated  # the output's positions, up to its length limit
        self.settled = 0  # how many of them are settled
        self.denoising_steps = 0
        self.commit_steps = [0] * len(self.tokens)  # by position: the step that last wrote it
        self.edits: list[int] = []  # the positions whose token the last step replaced

    def advance(self, step: Step, first: int) -> None:
        """Applies a step, in whose batch the plan's blocks start at number `first`, and plans the next."""
        self.write(step, first)
        self.settle()
        if self.settled < len(self.generated):
            self.plan_next()

    @abstractmethod
    def write(self, step: Step, first: int) -> None:
        """Takes the step's tokens."""

    def settle(self) -> None:  # noqa: B027 - `append` settles its token itself
        """Moves `settled` past the tokens that have become final."""

    def plan_next(self) -> None:  # noqa: B027 - some decoders take only one step
        """Prepares the blocks for the next step, and replaces `plan` if other rows are needed."""

    def append(self, token: int, step: int) -> None:
        """Writes and settles the next position, which is in no open block."""
        position = self.generated[self.settled]
        self.tokens[position : position + 1] = [token]
        self.commit_steps[position : position + 1] = [step]
        self.settled += 1

    def of_output(self, by_position: list[int], start: int, end: int) -> list[int]:
        """Takes from `tokens` or `commit_steps` the entries of the output's tokens with the numbers [start, end)."""
        if type(generated := self.generated) is range:
            return by_position[generated.start + start : generated.start + end]
        return [by_position[position] for position in generated[start:end]]

    @property
    def has_draft(self) -> bool:
        """Whether positions after the settled ones are being worked on."""
        return False

    def draft(self) -> list[int | None]:
        """The tokens at those positions, with None for a mask."""
        return []

    def move_with_tokens(self, by_position: dict[int, Any]) -> None:  # noqa: B027 - most decoders never move a token
        """If the last step moved tokens to other positions, moves their entries too."""

    def output_fields(self) -> dict[str, Any]:
        """The fields of `CompletionOutput` that only this kind of decoder fills in."""
        return {}

    def new_thoughts(self) -> Thinking | None:
        """For a decoder that lays out thoughts itself: how they stand, and those finished since the last call."""
        return None

    @property
    def most_steps(self) -> int:
        """The most denoising steps that its settings can ask for: one for each position, even past `max_tokens`."""
        return self.max_length - self.generated[0]

    def max_tokens_within(self, length: int) -> int:
        """The largest `max_tokens` that keeps `max_length` within `length`, which is less than the context."""
        return (self.request.params.max_tokens or DEFAULT_MAX_TOKENS) + length - self.max_length

    def _plan_next_token(self, index: int, temperature: float, layout: Layout = CAUSAL) -> None:
        """Plans to run the last row, which predicts the token after it. `index` numbers the block of that token."""
        length = len(self.tokens)
        block = OpenBlock(self.request, index, temperature, candidates=[length], certain=True)
        self.plan = Plan(self.tokens, layout, length - 1, length, [block], shift=1)

    def _take_next_token(self, step: Step, first: int) -> None:
        """Writes the token of a step that `_plan_next_token` planned."""
        (token,) = step.writes[first].values()
        self.append(token, self.denoising_steps)


class Lack(NamedTuple):
    """Settings that a scheme cannot honour, since they would have no effect."""

    names: Collection[str]
    reason: str
    because: tuple[str, ...] = ()  # the other settings whose values make it so


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """How a model generates: its defaults, its special tokens, and the decoder that it needs."""

    defaults: SamplingParams
    stop_ids: frozenset[int]
    mask_id: int = -1  # never proposed
    open_ended_chats: bool = False  # without `max_tokens`, a chat runs until the model stops or there is no room

    infills: ClassVar[bool] = False  # its rows see the text after a gap
    thinks_in_blocks: ClassVar[bool] = False  # its decoder lays out the thoughts, and no chat template does
    settings: ClassVar[frozenset[str]] = frozenset()  # those of `DECODING` that it has

    @property
    def caches(self) -> tuple[str, ...]:
        """The values of `approximate_cache` that it offers."""
        return ()

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """The settings with every default filled in. Refuses those that would have no effect."""
        if (cache := params.approximate_cache) and cache not in self.caches:
            own = " and ".join(map(repr, self.caches)) or "none"
            message = f"approximate_cache={cache!r} is for {WHO_HAS_CACHE[cache]}; this model has {own}"
            raise ParameterError("approximate_cache", message)
        resolved = self.with_defaults(params)
        lacking = self.lacking(resolved)
        for name, value in params.given().items():
            if (lack := lacking.get(name)) and value != getattr(NEUTRAL, name):
                raise ParameterError(name, f"{name} cannot be honoured: {lack.reason}", lack.because)
        return resolved

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        return params.over(self.defaults, NEUTRAL)

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        """The settings that have no effect under the resolved `params`. A subclass yields its own first."""
        has = self.settings | {"approximate_cache"} if self.caches else self.settings
        yield Lack(DECODING - has, "this model's way of decoding does not have it")

    def lacking(self, params: SamplingParams) -> dict[str, Lack]:
        """The first of `lacks` that names each setting."""
        return {name: lack for lack in reversed(list(self.lacks(params))) for name in lack.names}

    @abstractmethod
    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        """A decoder, planned for its first step. The prompt leaves room for at least one token."""


def output_positions(request: SampleRequest, max_model_len: int) -> range:
    """From the prompt's end to `max_tokens` or the context's end."""
    start = len(request.tokens)
    return range(start, min(start + (request.params.max_tokens or DEFAULT_MAX_TOKENS), max_model_len))
