"""What a request returns."""

from dataclasses import dataclass, field
from typing import Literal

from unmask.engine.output.logs import Snapshot

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1. None, with a NaN logprob, for a token that a mixin chose outside the likeliest
    decoded_token: str | None


@dataclass(frozen=True, slots=True)
class DraftToken:
    """A position that is not settled yet."""

    token_id: int | None  # None is a mask
    text: str
    edited: bool  # the last step replaced its token


@dataclass(frozen=True, slots=True)
class Thought:
    size: int  # in tokens, padding included
    text: str


@dataclass(frozen=True, slots=True)
class Phase:
    tokens: int
    seconds: float


@dataclass(slots=True)
class Trajectory:
    """Every write of an answer in order, as parallel lists. It includes edits, and tokens past the answer's end."""

    positions: list[int]  # from the answer's start
    token_ids: list[int]
    steps: list[int]  # the answer's forward, from 0. It saw the writes of all earlier ones
    logprobs: list[float]  # under the distribution that the token was drawn from


@dataclass(slots=True)
class CompletionOutput(Snapshot):
    """One answer. While it streams, it holds only what is settled: later outputs add to it and never change it."""

    index: int
    text: str
    token_ids: list[int]  # they end with the stop token, or with the token that completes a stop string
    finish_reason: FinishReason | None
    commit_steps: list[int]  # the denoising step, from 0, that last wrote each token
    logprobs: list[dict[int, Logprob]] | None = None  # per token: the token itself first, then the likeliest
    stop_reason: int | str | None = None  # the stop id or stop string
    error: str | None = None
    forwards: int = 0  # those that made proposals for this answer
    draft: list[DraftToken] = field(default_factory=list)  # what follows `token_ids`, if drafts were asked for
    fills: list[str] = field(default_factory=list)  # from `LLM.infill`: the text of each gap
    reasoning: str | None = None  # a chat model's thought, which `text` leaves out and `token_ids` includes
    thoughts: list[Thought] = field(default_factory=list)  # the finished pieces of `reasoning`
    open_thought: Thought | None = None  # the block being denoised, with its settled text; `draft` is the rest
    thinking_ended_itself: bool | None = None  # False if a limit ended it; None before that, or with no thinking
    phases: dict[str, Phase] = field(default_factory=dict, compare=False)  # "thinking", if any, and "answer"
    readings: list[list[float]] = field(default_factory=list)  # of a decision: per slot, its labels' probabilities
    accepted_drafts: int = 0  # in self-speculation and I-DLM, the drafted tokens that verification agreed with
    rejected_drafts: int = 0
    trajectory: Trajectory | None = None  # if it was asked for, once the answer has finished

    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(slots=True)
class RequestMetrics:
    """Times are from `time.perf_counter`."""

    arrival_time: float = 0.0
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    forwards: int = 0  # all that the request took part in
    denoising_steps: int = 0  # of its longest-running answer
    preemptions: int = 0
    # Once it has finished: the seconds between the steps that settled tokens, for each answer in turn.
    inter_token_latencies: list[float] = field(default_factory=list, repr=False)


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # one per `n`
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # nothing predicts the first token
    weight_version: str = "0"  # of the weights that wrote all of it, as `update_weights` returned it


@dataclass(frozen=True, slots=True)
class EngineStats:
    """Gauges, then totals since the engine started."""

    running: int
    waiting: int
    num_pages: int
    held_pages: int  # by running requests; cached pages that none holds can be reused, so they are not counted
    kv_cache_usage: float  # the share that is held of the fuller pool: full-attention or sliding-window pages
    forwards: int
    rows: int
    proposing_forwards: int  # one for each answer that got proposals in each forward
    generated_tokens: int
    prompt_tokens: int
    cached_prompt_tokens: int
    preemptions: int
