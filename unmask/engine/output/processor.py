"""Turns the engine's deltas into text and `RequestOutput`s, at the cost of only what is new."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise

from unmask.decoders.hybrid import ReasoningDecoder
from unmask.engine.output.completion import CompletionBuilder, logprobs_of
from unmask.engine.output.delta import Delta
from unmask.engine.output.reasoning import ReasoningBuilder
from unmask.engine.output.records import CompletionOutput, DraftToken, Logprob, RequestMetrics, RequestOutput
from unmask.engine.output.text import TextStream
from unmask.engine.request import ChildRequest, ParentRequest
from unmask.models.tokenizer import Tokenizer
from unmask.scheduler.request import Request

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class RequestState:
    parent: ParentRequest
    builders: list[CompletionBuilder]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # replaced, never changed, since outputs share it


class OutputProcessor:
    """Holds each request from its arrival until its last output."""

    def __init__(self, tokenizer: Tokenizer | None, release: Callable[[Request], None]) -> None:
        """`release` takes an answer out of the scheduler."""
        self.requests: dict[str, tuple[RequestState, ChildRequest]] = {}  # by the child's id
        self.generated_tokens = 0
        self._tokenizer = tokenizer
        self._release = release
        self._draft_token = lru_cache(2**16)(partial(_draft_token, tokenizer))

    def add(self, parent: ParentRequest) -> None:
        builders = [self._new_builder(parent, child) for child in parent.answers]
        state = RequestState(parent, builders, None if parent.params.prompt_logprobs is None else [None])
        self.requests |= {child.request.id: (state, child) for child in parent.answers}

    def abort(self, request_id: str) -> RequestOutput | None:
        state, _ = self.requests.get(request_id, (None, None))
        if state is None or state.parent.id != request_id:
            return None
        for child in state.parent.answers:
            self._add(state, child, Delta(child.request.id, [], [], "abort"))
            self._end(child)
        return self._output(state, True)

    def process(self, deltas: Iterable[Delta]) -> list[RequestOutput]:
        """The outputs of the requests that have ended, and of the streaming ones that have news."""
        news: dict[RequestState, None] = {}
        for delta in deltas:
            state, child = self.requests[delta.id]
            self._add(state, child, delta)
            if state.parent.report != "final" or child.finish_reason:
                news[state] = None
        outputs = []
        for state in news:
            finished = all(builder.finish_reason for builder in state.builders)
            if finished or state.parent.report != "final":
                outputs.append(self._output(state, finished))
        return outputs

    def _new_builder(self, parent: ParentRequest, child: ChildRequest) -> CompletionBuilder:
        hybrid, tokenizer = isinstance(child.decoder, ReasoningDecoder), self._tokenizer
        tags = None if hybrid else parent.prompt.thought
        streaming = parent.report != "final"
        text = TextStream(tokenizer, parent.params, tags, streaming, parent.prompt.call_tags) if tokenizer else None
        return (ReasoningBuilder if hybrid else CompletionBuilder)(child.index, child.decoder, tokenizer, text)

    def _add(self, state: RequestState, child: ChildRequest, delta: Delta) -> None:
        builder, metrics = state.builders[child.index], state.parent.metrics
        if builder.finish_reason:
            return
        try:
            if count := builder.add(delta):
                self.generated_tokens += count
                builder.settle_times.append(now := time.perf_counter())
                metrics.first_token_time = metrics.first_token_time or now
            if child.wants_drafts:
                builder.draft = list(map(self._draft_token, delta.draft))
                for index in delta.edits:
                    builder.draft[index] = self._draft_token(delta.draft[index], True)
        except Exception as error:  # noqa: BLE001 - a fault in one request's text must not take the others down
            builder.fail(_logged(child.request.id, error))
        if builder.finish_reason and not child.finish_reason:
            self._end(child)

    def _end(self, child: ChildRequest) -> None:
        """If the child has rows in a forward that is in flight, the engine will drop them."""
        self._release(child.request)
        child.finish_reason = child.finish_reason or "abort"

    def _output(self, state: RequestState, finished: bool) -> RequestOutput:
        parent, metrics = state.parent, state.parent.metrics
        try:
            if parent.prompt_scores:
                new = [logprobs_of(scores.token, scores, self._tokenizer) for scores in parent.prompt_scores]
                state.prompt_logprobs, parent.prompt_scores = [*(state.prompt_logprobs or ()), *new], []
            answers = [builder.output(metrics.first_scheduled_time, finished) for builder in state.builders]
        except Exception as error:  # noqa: BLE001 - nor must a fault in its outputs
            finished, reason = True, _logged(parent.id, error)
            answers = [CompletionOutput(child.index, "", [], "error", [], error=reason) for child in parent.answers]
            for child in parent.answers:
                self._end(child)
        steps = preemptions = 0
        for child in reversed(parent.answers):  # the parent's own id goes last, so that after Ctrl-C `abort` finds it
            steps = max(steps, child.decoder.denoising_steps)
            preemptions += child.request.preemptions
            if finished:
                self.requests.pop(child.request.id, None)
        gaps = []
        if finished:
            metrics.finished_time = time.perf_counter()
            gaps = [later - earlier for each in state.builders for earlier, later in pairwise(each.settle_times)]
        times = metrics.arrival_time, metrics.first_scheduled_time, metrics.first_token_time, metrics.finished_time
        return RequestOutput(
            parent.id,
            parent.prompt.text,
            parent.prompt.token_ids,
            answers,
            finished,
            parent.cached_tokens,
            RequestMetrics(*times, metrics.forwards, steps, preemptions, gaps),
            state.prompt_logprobs,
        )


def _draft_token(tokenizer: Tokenizer | None, token: int | None, edited: bool = False) -> DraftToken:
    return DraftToken(token, tokenizer.piece(token) if tokenizer and token is not None else "", edited)


def _logged(request_id: str, error: Exception) -> str:
    logger.error("The output of request %s could not be made", request_id, exc_info=error)
    return f"making its output raised {error!r}"
