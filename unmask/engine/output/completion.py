"""Builds one answer's `CompletionOutput`s from its deltas."""

import math
import time

from unmask.decoders.base import Decoder
from unmask.engine.output.delta import Delta
from unmask.engine.output.logs import Log, defer
from unmask.engine.output.records import CompletionOutput, DraftToken, FinishReason, Logprob, Phase, Thought
from unmask.engine.output.text import TextStream
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.output import Scores, read_scores


class CompletionBuilder:
    """Its lists and texts only grow, so a streamed output can point into them instead of copying them."""

    def __init__(self, index: int, decoder: Decoder, tokenizer: Tokenizer | None, text: TextStream | None) -> None:
        self.finish_reason: FinishReason | None = None
        self.draft: list[DraftToken] = []
        self.settle_times: list[float] = []  # of each step that gave it tokens
        self._index = index
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._text = text
        self._top = decoder.request.params.logprobs
        self._token_ids: list[int] = []
        self._commit_steps: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._thoughts: list[Thought] = []  # the finished ones
        self._thought_tokens = 0
        self._thought_until = 0.0  # when the last token of thought settled
        self._stop_reason: int | str | None = None
        self._error: str | None = None
        self._ended: float | None = None

    def add(self, delta: Delta) -> int:
        """Takes a delta's tokens, up to the one that completes a stop string. Returns how many."""
        ids, thought_tokens = delta.token_ids, self._thought_tokens
        count = self._add_text(ids) if ids else 0
        if self._top is not None:
            scored = zip(ids[:count], delta.scores, strict=False)
            self._logprobs += [logprobs_of(i, read_scores(row, self._top), self._tokenizer) for i, row in scored]
        self._token_ids += ids[:count]
        self._commit_steps += delta.commit_steps[:count]
        if self._thought_tokens > thought_tokens:
            self._thought_until = time.perf_counter()
        if self._text and self._text.stop:
            self._finish("stop")
        elif delta.finish_reason:
            self._stop_reason = delta.stop_id
            if self._text and delta.stop_id is not None:
                self._text.add_stop_token(delta.stop_id)
            self._finish(delta.finish_reason, delta.error)
        return count

    def fail(self, error: str) -> None:
        """Ends the answer as it stands. Its text is not touched again, since that may be what failed."""
        self.finish_reason, self._error, self._ended = "error", error, time.perf_counter()

    def output(self, started: float | None, last: bool) -> CompletionOutput:
        """`started` is when the request was first scheduled. The `last` output holds no reference to the logs."""
        decoder = self._decoder
        output = CompletionOutput(self._index, "", [], self.finish_reason, [], None, self._stop_reason, self._error)
        output.forwards = decoder.request.forwards
        output.draft = [] if self.finish_reason else self.draft
        output.accepted_drafts, output.rejected_drafts = decoder.accepted_drafts, decoder.rejected_drafts
        output.readings += decoder.readings
        if started:
            thinking, turn = self._thought_tokens, self._thought_until or started
            if thinking:
                output.phases["thinking"] = Phase(thinking, turn - started)
            ended = self._ended or time.perf_counter()
            output.phases["answer"] = Phase(len(self._token_ids) - thinking, ended - turn)
        logs: dict[str, Log] = {"token_ids": self._token_ids, "commit_steps": self._commit_steps}
        if self._text:
            logs["text"] = self._text.text
        if self._top is not None:
            logs["logprobs"] = self._logprobs
        self._add_thoughts(output, logs)
        if last:
            for name, log in logs.items():
                setattr(output, name, log[:])
        else:
            defer(output, logs)
        return output

    def _add_text(self, ids: list[int]) -> int:
        if not self._text:
            return len(ids)
        count = self._text.add(ids)
        self._thought_tokens = self._text.thought_tokens
        return count

    def _add_thoughts(self, output: CompletionOutput, logs: dict[str, Log]) -> None:
        if not (self._text and self._text.reasoning):
            return
        logs["reasoning"] = self._text.reasoning
        if self._text.thought.closed or self.finish_reason:
            self._thoughts = self._thoughts or [Thought(self._thought_tokens, self._text.reasoning[:])]
            output.thoughts += self._thoughts
            output.thinking_ended_itself = self._text.thought.closed

    def _finish(self, reason: FinishReason, error: str | None = None) -> None:
        if self._text:
            self._text.close(cut=reason != "stop")  # the text that was held back can complete a stop string
            if self._text.stop:
                self._stop_reason, reason = self._text.stop, "stop" if reason == "length" else reason
                constraint = self._decoder.constraint
                if constraint and reason == "stop" and not constraint.accepts(self._text.text[:]):
                    reason = "length"  # `stop` promises a valid answer, and this is only the start of one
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
