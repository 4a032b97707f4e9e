"""What the engine asks of every way of generating."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from unmask.config.sampling import NEUTRAL, SamplingParams
from unmask.decoders.inserts import Insert
from unmask.decoders.prompt import Prompt
from unmask.decoders.settings import DECODING, Conflict, Lack
from unmask.kernels.interface import Stat
from unmask.sampler.batch import OpenBlock, SampleRequest
from unmask.sampler.output import SampleOutput
from unmask.scheduler.layout import Layout

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Step:
    """The result of one forward, for all requests."""

    output: SampleOutput
    writes: list[dict[int, int]]  # per block of the batch: {position: token}

    def proposed(self, block: int) -> int:
        """The head's token at a block's first candidate, whatever a mixin has made of it."""
        return int(self.output.stats[self.output.batch.starts[block], Stat.TOKEN])


class Decoder(ABC):
    """One answer's state. Its attributes are always the plan for its next step, so planning costs and changes nothing.

    It is a `scheduler.request.Plan`, which explains the attributes from `tokens` to `max_length`.
    """

    unconditional: "Decoder | None" = None  # with classifier-free guidance, the branch that runs beside it

    def __init__(self, request: SampleRequest, generated: Sequence[int]) -> None:
        self.request = request
        self.tokens = self.inputs = request.tokens
        self.layout = Layout()
        self.window_start = 0
        self.window_end: int | None = None
        self.shareable = 0
        self.reusable = 0
        self.max_length = 0
        self.min_rows = 1  # the longest run of rows that can never be cut
        self.blocks: list[OpenBlock] = []  # those that want proposals
        self.inserts: list[Insert] = []  # for a model that takes side inputs
        self.generated = request.generated = generated  # the output's positions, up to its length limit
        self.settled = 0  # how many of them hold their last token
        self.denoising_steps = 0
        self.commit_steps: dict[int, int] = {}  # position -> the step that last wrote it, until that is reported
        self.edits: list[int] = []  # the positions whose token the last step replaced
        self.moved: dict[int, int] = {}  # for each token that the last step moved, its position -> where it was
        self.accepted_drafts = self.rejected_drafts = 0  # of a decoder that verifies them
        self.readings: list[list[float]] = []  # per slot of a template, its labels' probabilities
        self.constraint = request.constraint  # no token settles before it has read it
        if self.constraint:
            self.constraint.begin(range(generated[0], generated[-1] + 1))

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

    def stored(self) -> None:  # noqa: B027 - most plans always have blocks
        """Plans again once a window with no `blocks` has been launched, for its KV alone."""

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

    @property
    def most_steps(self) -> int:
        """The denoising steps that its settings can ask for: one for each position, even past `max_tokens`."""
        return self.max_length - self.generated[0]

    def max_tokens_within(self, length: int) -> int:
        """The largest `max_tokens` that keeps `max_length` within `length`, which is less than the context."""
        return (self.request.params.max_tokens or DEFAULT_MAX_TOKENS) + length - self.max_length

    def _append(self, token: int, step: int) -> None:
        """Settles the next position, which is in no open block."""
        position = self.generated[self.settled]
        self.tokens[position : position + 1] = [token]
        self.commit_steps[position] = step
        self.settled += 1

    def _plan_next_token(self) -> None:
        """Plans to run the last row, which predicts the token after it."""
        self.shareable = length = len(self.tokens)
        self.window_start = length - 1
        if self.constraint and not self.constraint.guided:  # if its token is rejected, the row runs again
            self.shareable, self.reusable = self.layout.cut(length - 1), length

    def _take_next_token(self, step: Step, first: int) -> None:
        """Applies a step that `_plan_next_token` planned."""
        constraint, (token,) = self.constraint, step.writes[first].values()
        if constraint and constraint.guided:
            self._append(constraint.commit(token, step.proposed(first)), self.denoising_steps)
        elif not constraint or constraint.read([token]):
            self._append(token, self.denoising_steps)

    def _append_forced(self, step: int, in_order: bool = False) -> None:
        """With no block open, settles the text that the grammar forces. The next forward stores it, as a prompt's.

        `in_order` says that tokens are written one by one, so that none could have been chosen before it.
        """
        while (constraint := self.constraint) and (forced := constraint.forced()) and (in_order or constraint.guided):
            constraint.read_forced(forced)
            self.request.skipped_forwards += len(forced)
            for token in forced:
                self._append(token, step)


class FixedRows(Decoder):
    """Rows that run for their hidden states, and ask for no proposals. The KV before their window is exact."""

    def __init__(self, request: SampleRequest, generated: Sequence[int], layout: Layout, window_start: int) -> None:
        super().__init__(request, generated)
        self.layout, self.max_length = layout, len(self.tokens)
        self.shareable = self.window_start = window_start
        spans = (span.end - span.start for span in layout.spans)
        self.min_rows = max(self.max_length - layout.cut(window_start), min(layout.block, window_start), *spans)

    def advance(self, step: Step, first: int) -> None:
        raise AssertionError("a plan with no blocks is never advanced")


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """How a model generates: its defaults, its special tokens, and the decoder that it needs."""

    defaults: SamplingParams
    stop_ids: frozenset[int]
    mask_id: int = -1  # never proposed
    open_ended_chats: bool = False  # without `max_tokens`, a chat runs until the model stops or there is no room

    infills: ClassVar[bool] = False  # its rows see the text after a gap
    settings: ClassVar[frozenset[str]] = frozenset()  # those of `DECODING` that it has

    def resolve(self, params: SamplingParams) -> SamplingParams:
        """The settings with every default filled in. Refuses those that would have no effect."""
        params = params.checked()
        resolved = self.with_defaults(params)
        for conflict in self.conflicts(params, resolved):
            raise conflict.error
        return resolved

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        return params.over(self.defaults, NEUTRAL)

    def lacks(self, params: SamplingParams) -> Iterator[Lack]:
        """The settings that have no effect under the resolved `params`. A subclass yields its own first."""
        yield Lack(DECODING - self.settings, "this model's way of decoding does not have it")

    def lacking(self, params: SamplingParams) -> dict[str, Lack]:
        """The first of `lacks` that names each setting."""
        return {name: lack for lack in reversed(list(self.lacks(params))) for name in lack.names}

    def conflicts(self, given: SamplingParams, resolved: SamplingParams) -> Iterator[Conflict]:
        """One for each given setting that asks for something that this scheme lacks."""
        lacking = self.lacking(resolved)
        for name, value in given.given().items():
            if (lack := lacking.get(name)) and value != getattr(NEUTRAL, name):
                yield Conflict.of(name, f"{name} cannot be honoured: {lack.reason}", *lack.because)

    @abstractmethod
    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        """A decoder, planned for its first step. The prompt leaves room for at least one token."""


def output_positions(request: SampleRequest, max_model_len: int) -> range:
    """From the prompt's end to `max_tokens` or the context's end."""
    start = len(request.tokens)
    return range(start, min(start + (request.params.max_tokens or DEFAULT_MAX_TOKENS), max_model_len))
