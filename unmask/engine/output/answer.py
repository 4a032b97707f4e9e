"""One of a request's n answers: collects what its decoder settles, and decides when and why it ends."""

import math
import time

from unmask.decoders.base import Decoder
from unmask.decoders.prompt import ThoughtTags
from unmask.engine.output.records import CompletionOutput, DraftToken, FinishReason, Logprob, Phase, Thought
from unmask.engine.output.text import TextStream
from unmask.engine.output.thoughts import ThinkingStream
from unmask.models.tokenizer import Tokenizer
from unmask.sampler.output import Scores
from unmask.scheduler.request import Request

MAX_IDLE_STEPS = 256  # steps in a row that write nothing; only a mixin can cause them


class Answer:
    def __init__(
        self,
        index: int,
        decoder: Decoder,
        tokenizer: Tokenizer | None,
        streaming: bool,
        thought: ThoughtTags | None = None,
    ) -> None:
        params = decoder.request.params
        self.index = index
        self.decoder = decoder
        self.request = Request(decoder.request.id, decoder, params.cache_salt)
        self.token_ids: list[int] = []
        self.scores: dict[int, Scores] | None = None if params.logprobs is None else {}  # by position
        self.finish_reason: FinishReason | None = None
        self._tokenizer = tokenizer
        self._text: TextStream | None = None
        if tokenizer and thought:
            self._text = ThinkingStream(tokenizer, params.stop or (), params.skip_special_tokens, thought)
        elif tokenizer:
            self._text = TextStream(tokenizer, params.stop or (), params.skip_special_tokens, streaming)
        self._logprobs: list[dict[int, Logprob]] = []
        self._stop_id: int | None = None
        self._error: str | None = None
        self._idle_steps = 0
        self._thought_until = 0.0  # when the last token of thought settled
        self._ended: float | None = None

    def collect(self, wrote: bool) -> int:
        """Takes the tokens that a step settled, up to the first stop. Returns how many."""
        self._idle_steps = 0 if wrote else self._idle_steps + 1
        decoder = self.decoder
        if decoder.settled == len(self.token_ids):
            if self._idle_steps > MAX_IDLE_STEPS:
                self.finish("error", f"a sampler mixin let {MAX_IDLE_STEPS} steps in a row write nothing")
            return 0
        tokens, thought_tokens = decoder.tokens, self._thought_tokens
        ids = self._take([tokens[position] for position in decoder.generated[len(self.token_ids) : decoder.settled]])
        self.token_ids += ids
        if self._thought_tokens > thought_tokens:
            self._thought_until = time.perf_counter()
        if self._stop_id is not None or self._stop_string is not None:
            self.finish("stop")
        elif decoder.settled == len(decoder.generated):
            self.finish("length")
        return len(ids)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if self._text:
            self._text.close()
        self.finish_reason = "stop" if reason == "length" and self._stop_string else reason
        self._error = error
        self._ended = time.perf_counter()

    def output(self, drafts: bool, started: float | None) -> CompletionOutput:
        """`started` is when the request was first scheduled."""
        decoder = self.decoder
        positions = decoder.generated[: len(self.token_ids)]
        if self.scores is not None:
            for position in positions[len(self._logprobs) :]:
                self._logprobs.append(logprobs_of(decoder.tokens[position], self.scores[position], self._tokenizer))
        output = CompletionOutput(
            index=self.index,
            text=self._text.text if self._text else "",
            token_ids=list(self.token_ids),
            finish_reason=self.finish_reason,
            commit_steps=[decoder.commit_steps[position] for position in positions],
            logprobs=None if self.scores is None else list(self._logprobs),
            stop_reason=self._stop_string or self._stop_id,
            error=self._error,
            forwards=decoder.request.forwards,
            draft=self._draft() if drafts and not self.finish_reason else [],
            phases=self._phases(started) if started else {},
            readings=list(decoder.readings),
        )
        self._add_thoughts(output)
        return output

    def _take(self, ids: list[int]) -> list[int]:
        """Adds newly settled tokens to the text, and returns those that come before any stop."""
        stop_ids = self.decoder.request.stop_ids
        if not stop_ids.isdisjoint(ids):
            stop = next(i for i, token in enumerate(ids) if token in stop_ids)
            ids, self._stop_id = ids[:stop], ids[stop]
        return ids[: self._text.add(ids)] if self._text else ids

    @property
    def _thought_tokens(self) -> int:
        return self._text.thought_tokens if self._text else 0

    def _add_thoughts(self, output: CompletionOutput) -> None:
        if self._text and self._text.reasoning:
            output.reasoning = self._text.reasoning
            if self._text.thought_closed or self.finish_reason:
                output.thoughts = [Thought(self._thought_tokens, output.reasoning)]
                output.thinking_ended_itself = self._text.thought_closed

    def _phases(self, started: float) -> dict[str, Phase]:
        thinking, turn = self._thought_tokens, self._thought_until or started
        answer = Phase(len(self.token_ids) - thinking, (self._ended or time.perf_counter()) - turn)
        return {"thinking": Phase(thinking, turn - started), "answer": answer} if thinking else {"answer": answer}

    @property
    def _stop_string(self) -> str | None:
        return self._text.stop if self._text else None

    def _draft(self) -> list[DraftToken]:
        decoder, tokenizer = self.decoder, self._tokenizer
        return [
            DraftToken(
                token, tokenizer.piece(token) if tokenizer and token is not None else "", position in decoder.edits
            )
            for position, token in zip(decoder.generated[decoder.settled :], decoder.draft(), strict=False)
        ]


def logprobs_of(token: int, scores: Scores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    known = {other: (logprob, rank) for rank, (other, logprob) in enumerate(scores.top, 1)}
    own = (scores.logprob, scores.rank) if token == scores.token else known.get(token, (math.nan, None))
    entries = {token: own} | {other: entry for other, entry in known.items() if other != token}
    return {
        i: Logprob(entry[0], entry[1], tokenizer.piece(i, False) if tokenizer else None) for i, entry in entries.items()
    }
