"""Builds one answer's `CompletionOutput`s from its deltas."""

import math
import time
from itertools import starmap

from unmask.config.tags import Thinking
from unmask.engine.output.delta import Arrival, Delta
from unmask.engine.output.logs import Log, defer
from unmask.engine.output.records import CompletionOutput, DraftToken, FinishReason, Logprob, Phase, Thought
from unmask.engine.output.text import TextStream
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.output import Scores, read_scores


class CompletionBuilder:
    """Collects one answer. Its lists and texts only grow, so a streamed output points into them and copies nothing."""

    def __init__(self, index: int, request: Arrival, tokenizer: Tokenizer | None) -> None:
        self.finish_reason: FinishReason | None = None
        self.latest = Delta(request.answer_ids[index])
        self.draft: list[DraftToken] = []
        self.settle_times: list[float] = []  # of each step that gave it tokens
        self._index, self._request, self._tokenizer = index, request, tokenizer
        self._text = tokenizer and TextStream(tokenizer, request.params, request.thought_tags, request.call_tags)
        self._top = request.params.logprobs
        self._token_ids: list[int] = []
        self._commit_steps: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._thoughts: list[Thought] = []  # the finished ones
        self._open_thought: Thought | None = None
        self._reasoning: str | None = None  # of thoughts that the decoder laid out
        self._thought_tokens = 0
        self._thought_until = 0.0  # when the last token of thought settled
        self._stop_reason: int | str | None = None
        self._error: str | None = None
        self._ended: float | None = None

    def add(self, delta: Delta) -> int:
        """Takes a delta's tokens, up to the one that completes a stop string. Returns how many it took."""
        self.latest, text = delta, self._text
        count = self._add_tokens(delta) if delta.token_ids else 0
        if delta.thinking:
            self._add_thoughts(delta.thinking)
        if text and text.stop:
            self._finish("stop")
        elif delta.finish_reason:
            self._stop_reason = delta.stop_id
            if text and delta.stop_id is not None and self._request.params.include_stop_str_in_output:
                text.add([delta.stop_id])
            self._finish(delta.finish_reason, delta.error)
        return count

    def fail(self, error: str) -> None:
        """Ends the answer as it stands. Its text is not touched again, since that may be what failed."""
        self.finish_reason, self._error, self._ended = "error", error, time.perf_counter()

    def output(self, started: float | None, last: bool) -> CompletionOutput:
        """The answer so far. `started` is when its request was first scheduled. The `last` output owns its data."""
        latest, text, count = self.latest, self._text, len(self._token_ids)
        ending, draft = self.finish_reason, [] if self.finish_reason else self.draft
        ids, steps = self._token_ids, self._commit_steps  # These two are replaced below, by copies or by views.
        output = CompletionOutput(
            self._index, "", ids, ending, steps, None, self._stop_reason, self._error, latest.forwards, draft
        )
        if started:
            thinking, turn = self._thought_tokens, self._thought_until or started
            if thinking:
                output.phases["thinking"] = Phase(thinking, turn - started)
            ended = self._ended or time.perf_counter()
            output.phases["answer"] = Phase(count - thinking, ended - turn)
        logs: dict[str, tuple[Log, int]] = {"token_ids": (ids, count), "commit_steps": (steps, count)}
        if text:
            logs["text"] = text.text, text.text.length
        if self._top is not None:
            logs["logprobs"] = self._logprobs, len(self._logprobs)
        if latest.thinking:
            output.thoughts, output.reasoning = list(self._thoughts), self._reasoning
            output.open_thought = None if self.finish_reason else self._open_thought
        elif text and text.reasoning.length:
            logs["reasoning"] = text.reasoning, text.reasoning.length
            if text.thought.closed or self.finish_reason:
                self._thoughts = self._thoughts or [Thought(self._thought_tokens, text.reasoning[:])]
                output.thoughts, output.thinking_ended_itself = list(self._thoughts), text.thought.closed
        if ending:
            output.trajectory = latest.trajectory
        if latest.output_fields:
            for name, value in latest.output_fields.items():
                setattr(output, name, value)
        if last:
            for name, (log, _) in logs.items():
                setattr(output, name, log[:])
        else:
            defer(output, logs)
        return output

    def _add_tokens(self, delta: Delta) -> int:
        text, thought_tokens = self._text, self._thought_tokens
        ids = delta.token_ids if delta.stop_id is None else delta.token_ids[:-1]  # `add` gives the text a stop token.
        if delta.thinking:  # The text, and so the stop strings, start after the thinking.
            thinking = min(delta.thinking.tokens - thought_tokens, len(ids))
            count = thinking + text.add(ids[thinking:]) if text else len(ids)
            self._thought_tokens += thinking
        elif text:
            count, self._thought_tokens = text.add(ids), text.thought_tokens
        else:
            count = len(ids)
        if not (text and text.stop):
            count = len(ids := delta.token_ids)
        if self._thought_tokens > thought_tokens:
            self._thought_until = time.perf_counter()
        if self._top is not None:
            scored = zip(ids[:count], delta.scores, strict=False)
            self._logprobs += [logprobs_of(i, read_scores(row, self._top), self._tokenizer) for i, row in scored]
        self._token_ids += ids[:count]
        self._commit_steps += delta.commit_steps[:count]
        self.settle_times += delta.times
        return count

    def _add_thoughts(self, thinking: Thinking) -> None:
        def thought(size: int, ids: list[int]) -> Thought:
            return Thought(size, self._tokenizer.decode(ids) if self._tokenizer else "")

        if thinking.finished:
            self._thoughts += starmap(thought, thinking.finished)
            self._reasoning = "\n".join(each.text for each in self._thoughts) or None
        self._open_thought = thought(*thinking.open) if thinking.open else None

    def _finish(self, reason: FinishReason, error: str | None = None) -> None:
        if text := self._text:
            text.close(cut=reason != "stop")  # The text that was held back can complete a stop string.
            if text.stop:
                self._stop_reason, reason = text.stop, "stop" if reason == "length" else reason
                if reason == "stop" and self._request.is_valid and not self._request.is_valid(text.text[:]):
                    reason = "length"  # Under a grammar "stop" promises a valid answer, and this only starts one.
        self.finish_reason, self._error, self._ended = reason, error, time.perf_counter()


def logprobs_of(token: int, scores: Scores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token itself comes first, then the likeliest. It runs for every token, so it builds each entry only once."""
    piece = tokenizer.piece if tokenizer else lambda *_: None
    if token == scores.token:
        entries = {token: Logprob(scores.logprob, scores.rank, piece(token, False))}
    else:  # A mixin chose it, so it is known only if it is among the likeliest.
        entries = {token: Logprob(math.nan, None, piece(token, False))}
    for rank, (other, logprob) in enumerate(scores.top.items(), 1):
        if other != token or token != scores.token:
            entries[other] = Logprob(logprob, rank, piece(other, False))
    return entries
