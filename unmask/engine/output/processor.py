"""Turns the engine's deltas into text and `RequestOutput`s, at the cost of only what is new."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise

from unmask.engine.output.completion import CompletionBuilder, logprobs_of
from unmask.engine.output.delta import Arrival, Delta
from unmask.engine.output.records import CompletionOutput, DraftToken, Logprob, RequestMetrics, RequestOutput
from unmask.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class RequestState:
    request: Arrival
    weight_version: str
    arrival_time: float
    builders: list[CompletionBuilder]
    unfinished: set[str]  # the ids of those answers
    latest: Delta  # of any of its answers
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # never changed in place, since outputs share it


class OutputProcessor:
    """Follows each request from its arrival through its deltas. It never sees the engine's own state."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.answers: dict[str, tuple[RequestState, CompletionBuilder]] = {}  # by id, until the request's last output
        self.dropped_tokens = 0  # those that came after a stop string
        self._tokenizer = tokenizer
        self._draft_token = lru_cache(2**16)(partial(_draft_token, tokenizer))

    def add(self, request: Arrival, weight_version: str) -> None:
        builders = [CompletionBuilder(index, request, self._tokenizer) for index in range(len(request.answer_ids))]
        state = RequestState(
            request, weight_version, time.perf_counter(), builders, set(request.answer_ids), builders[0].latest
        )
        if request.params.prompt_logprobs is not None:
            state.prompt_logprobs = [None]  # Nothing predicts the first token.
        self.answers |= {id: (state, builder) for id, builder in zip(request.answer_ids, builders, strict=True)}

    def process(self, deltas: Iterable[Delta]) -> tuple[list[RequestOutput], list[str]]:
        """Returns outputs for the requests that have ended or are streaming, and the ids of the answers to stop.

        Those are the answers that have ended here, with a stop string or an error.
        """
        changed: dict[RequestState, None] = {}
        stopped: list[str] = []
        for delta in deltas:
            if delta.id not in self.answers:  # Ctrl-C came after its last output was made.
                continue
            state, builder = self.answers[delta.id]
            changed[state] = None
            if not builder.finish_reason:
                self._add(state, builder, delta)
                if builder.finish_reason and not delta.finish_reason:
                    stopped.append(delta.id)
            if builder.finish_reason:
                state.unfinished.discard(delta.id)
        outputs = []
        for state in changed:
            if not state.unfinished or state.request.streaming:
                outputs.append(self._output(state, finished=not state.unfinished))
        return outputs, stopped

    def _add(self, state: RequestState, builder: CompletionBuilder, delta: Delta) -> None:
        state.latest = delta
        try:
            if delta.prompt_scores:
                new = [logprobs_of(scores.token, scores, self._tokenizer) for scores in delta.prompt_scores]
                state.prompt_logprobs = [*(state.prompt_logprobs or ()), *new]
            self.dropped_tokens += len(delta.token_ids) - builder.add(delta)
            if delta.draft or builder.draft:
                builder.draft = list(map(self._draft_token, delta.draft))
                for index in delta.edits:
                    builder.draft[index] = self._draft_token(delta.draft[index], True)
        except Exception as error:  # noqa: BLE001 - a fault in one request's text must not take the others down
            builder.fail(_logged(delta.id, error))

    def _output(self, state: RequestState, finished: bool) -> RequestOutput:
        request, latest = state.request, state.latest
        try:
            answers = [builder.output(latest.scheduled_time, finished) for builder in state.builders]
        except Exception as error:  # noqa: BLE001 - nor must a fault in its outputs
            finished, reason = True, _logged(request.id, error)
            answers = [CompletionOutput(i, "", [], "error", [], error=reason) for i in range(len(state.builders))]
        if finished:
            for id in request.answer_ids:
                self.answers.pop(id, None)
        return RequestOutput(
            request.id,
            request.prompt,
            request.prompt_token_ids,
            answers,
            finished,
            latest.cached_tokens,
            _metrics(state, finished),
            state.prompt_logprobs,
            state.weight_version,
        )


def _metrics(state: RequestState, finished: bool) -> RequestMetrics:
    first_token_time, steps, preemptions = None, 0, 0
    for builder in state.builders:
        if (times := builder.settle_times) and (first_token_time is None or times[0] < first_token_time):
            first_token_time = times[0]
        if builder.latest.denoising_steps > steps:
            steps = builder.latest.denoising_steps
        preemptions += builder.latest.preemptions
    latest = state.latest
    metrics = RequestMetrics(
        state.arrival_time, latest.scheduled_time, first_token_time, None, latest.request_forwards, steps, preemptions
    )
    if finished:
        metrics.finished_time = time.perf_counter()
        gaps = (pair for builder in state.builders for pair in pairwise(builder.settle_times))
        metrics.inter_token_latencies = [later - earlier for earlier, later in gaps]
    return metrics


def _draft_token(tokenizer: Tokenizer | None, token: int | None, edited: bool = False) -> DraftToken:
    return DraftToken(token, tokenizer.piece(token) if tokenizer and token is not None else "", edited)


def _logged(request_id: str, error: Exception) -> str:
    logger.error("The output of request %s could not be made", request_id, exc_info=error)
    return f"making its output raised {error!r}"
