"""One of a request's n answers: collects what its decoder settles, and decides when and why it ends."""

import math

from unmask.decoders.base import Decoder
from unmask.decoders.prompt import ThoughtTags
from unmask.engine.outputs import CompletionOutput, DraftToken, FinishReason, Logprob
from unmask.engine.text import TextStream
from unmask.engine.thoughts import ThinkingStream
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

    def collect(self, wrote: bool) -> int:
        """Takes the tokens that a step settled, up to the first stop. Returns how many."""
        self._idle_steps = 0 if wrote else self._idle_steps + 1
        decoder = self.decoder
        if decoder.settled == len(self.token_ids):
            if self._idle_steps > MAX_IDLE_STEPS:
                self.finish("error", f"a sampler mixin let {MAX_IDLE_STEPS} steps in a row write nothing")
            return 0
        tokens, stop_ids = decoder.tokens, decoder.request.stop_ids
        ids = [tokens[position] for position in decoder.generated[len(self.token_ids) : decoder.settled]]
        if not stop_ids.isdisjoint(ids):
            stop = next(i for i, token in enumerate(ids) if token in stop_ids)
            ids, self._stop_id = ids[:stop], ids[stop]
        if self._text:
            ids = ids[: self._text.add(ids)]
        self.token_ids += ids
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

    def output(self, drafts: bool) -> CompletionOutput:
        decoder = self.decoder
        positions = decoder.generated[: len(self.token_ids)]
        if self.scores is not None:
            for position in positions[len(self._logprobs) :]:
                self._logprobs.append(logprobs_of(decoder.tokens[position], self.scores[position], self._tokenizer))
        return CompletionOutput(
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
            reasoning=self._text.reasoning if self._text else None,
        )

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
