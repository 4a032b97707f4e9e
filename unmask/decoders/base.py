"""What the engine asks of every way of generating."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from unmask.decoders.inserts import Insert
from unmask.decoders.prompt import Prompt
from unmask.errors import ParameterError
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.output import SampleOutput
from unmask.sampler.params import NEUTRAL, SamplingParams
from unmask.scheduler.layout import Layout

DEFAULT_MAX_TOKENS = 256

# The settings that every model honours.
COMMON = frozenset(
    {"max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed", "n", "stop", "stop_token_ids"}
    | {"ignore_eos", "skip_special_tokens", "logprobs", "cache_salt", "extra_args", "thinking"}
)


@dataclass(frozen=True, slots=True)
class Step:
    """The result of one forward, for all requests."""

    output: SampleOutput
    writes: list[dict[int, int]]  # per block of the batch: {position: token}


class Decoder(ABC):
    """One answer's state. Its attributes are always the plan for its next step, so planning costs and changes nothing.

    It is a `scheduler.request.Plan`, which explains the attributes from `tokens` to `max_length`.
    """

    def __init__(self, request: SampleRequest, generated: Sequence[int]) -> None:
        self.request = request
        self.tokens = request.tokens
        self.layout = Layout()
        self.window_start = 0
        self.window_end: int | None = None
        self.shareable = 0
        self.reusable = 0
        self.max_length = 0
        self.min_rows = 1  # the longest run of rows that can never be cut
        self.blocks: list[OpenBlock] = []  # those that want proposals
        self.inserts: list[Insert] = []  # for a model that takes side inputs
        self.generated = generated  # the output's positions, up to its length limit
        self.settled = 0  # how many of them hold their last token
        self.denoising_steps = 0
        self.commit_steps: dict[int, int] = {}  # position -> the step that last wrote it, until that is reported
        self.edits: list[int] = []  # the positions whose token the last step replaced
        self.readings: list[list[float]] = []  # per slot of a template, its labels' probabilities

    @abstractmethod
    def advance(self, step: Step, first: int) -> None:
        """Applies a step, in whose batch `blocks` start at number `first`, and plans the next."""

    def write_ahead(self, step: Step, first: int) -> bool:
        """Whether `advance` can wait until the next forward is launched, since the step changes only `tokens`.

        If so, this has written them. The rest of the plan must stay as it is, and the answer must not end.
        """
        return False

    def preempted(self) -> None:  # noqa: B027 - exact KV is computed again with no help from the decoder
        """Plans again, if the plan counted on `reusable` KV."""

    def draft(self) -> list[int | None]:
        """The tokens of the unsettled `generated` positions that are being worked on; None is a mask."""
        return []

    def settled_tokens(self, start: int) -> list[int]:
        """The settled output, from its token number `start` on."""
        if type(generated := self.generated) is range:
            return self.tokens[generated.start + start : generated.start + self.settled]
        return [self.tokens[position] for position in generated[start : self.settled]]

    @property
    def thought_tokens(self) -> int:
        """How many of the settled tokens are a thought that the decoder itself laid out. No stop applies to them."""
        return 0

    def max_tokens_within(self, length: int) -> int:
        """The largest `max_tokens` that keeps `max_length` within `length`, which is less than the context."""
        return (self.request.params.max_tokens or DEFAULT_MAX_TOKENS) + length - self.max_length


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """How a model generates: its defaults, its special tokens, and the decoder that it needs."""

    defaults: SamplingParams
    stop_ids: frozenset[int]
    mask_id: int = -1  # never proposed
    open_ended_chats: bool = False  # without `max_tokens`, a chat runs until the model stops or there is no room

    infills: ClassVar[bool] = False  # its rows see the text after a gap

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """The settings with every default filled in. Refuses those that would have no effect."""
        resolved = self.with_defaults(params)
        for name, value in params.given().items():
            if value != getattr(NEUTRAL, name) and (reason := self.why_unsupported(name, resolved)):
                raise ParameterError(name, f"{name} cannot be honoured: {reason}")
        return resolved

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        return params.over(self.defaults, NEUTRAL)

    @abstractmethod
    def why_unsupported(self, name: str, params: SamplingParams) -> str | None:
        """Why the setting `name` has no meaning for this model under `params`, if so."""

    @abstractmethod
    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        """A decoder, planned for its first step. The prompt leaves room for at least one token."""


def output_positions(request: SampleRequest, max_model_len: int) -> range:
    """From the prompt's end to `max_tokens` or the context's end."""
    start = len(request.tokens)
    return range(start, min(start + (request.params.max_tokens or DEFAULT_MAX_TOKENS), max_model_len))
