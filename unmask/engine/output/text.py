"""Turns an answer's tokens into its thought and its text, up to the first stop string."""

from collections.abc import Sequence
from copy import copy

from unmask.config.sampling import SamplingParams
from unmask.config.tags import ThoughtTags
from unmask.engine.output.detokenizer import REPLACEMENT, Detokenizer
from unmask.engine.output.logs import TextLog
from unmask.engine.output.stops import StopFinder
from unmask.engine.output.thoughts import ThoughtSplitter
from unmask.models.tokenizer import Tokenizer


class TextStream:
    """`text` and `reasoning` hold only what is certain, and end the same however the tokens arrive."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, tags: ThoughtTags | None, call_tags: tuple[str, ...] = ()
    ) -> None:
        self.text, self.reasoning = TextLog(), TextLog()
        self.thought = ThoughtSplitter(tags)
        self.thought_tokens = 0  # tags included
        self.stop: str | None = None  # the stop string that ended it
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens, call_tags)
        keeps_stop = params.include_stop_str_in_output
        self._stops = StopFinder(params.stop, self._detokenizer.hidden, keeps_stop) if params.stop else None
        self._trial: tuple[ThoughtSplitter, StopFinder] | None = None
        self._structured = params.structured_outputs is not None
        self._tokens = 0
        self._min_tokens = params.min_tokens or 0

    def add(self, ids: Sequence[int]) -> int:
        """Adds tokens, and returns how many it took: fewer than all if one completes a stop string."""
        if not self._stops and self.thought.is_over:
            self.text.append(self._detokenizer.add(ids))
            return len(ids)
        for count, token in enumerate(ids, 1):
            was_thinking = self.thought.is_open
            if self._stops:
                self._stops.armed = self._tokens >= self._min_tokens
            self._add_one(token)
            self._tokens += 1
            if was_thinking or self.thought.is_open:
                self.thought_tokens = self._tokens
            if self.stop:
                return count
        return len(ids)

    def close(self, cut: bool = False) -> None:
        """Adds the text that was held back. Under a grammar, an answer that is `cut` drops a partial character."""
        rest = self._detokenizer.flush()
        self._feed(rest.rstrip(REPLACEMENT) if cut and self._structured else rest, last=True)

    def _add_one(self, token: int) -> None:
        detokenizer, thought, stops = self._detokenizer, self.thought, self._stops
        if (spelling := detokenizer.hidden.get(token)) is None:
            self._feed(detokenizer.add([token]))
            if stops and (guess := detokenizer.guess(token)):
                self._try(guess, stops)
            return
        if thought.awaits(spelling):
            self._feed(detokenizer.flush())
            if thought.awaits(spelling):  # the flush may have shown that there is no thought
                return self._feed(spelling)
        if stops and token in stops.stand_ins and not thought.is_open:
            self._feed(detokenizer.flush() + stops.stand_ins[token])

    def _feed(self, piece: str, last: bool = False) -> None:
        if (piece or last) and not self.stop:
            thought, answer = self.thought.feed(piece, last)
            if self._stops:
                answer = self._stops.feed(answer, last)
                self.stop, self._trial = self._stops.found, None
            self.reasoning.append(thought)
            self.text.append(answer)

    def _try(self, guess: str, stops: StopFinder) -> None:
        """Looks for a stop string inside a run of byte tokens, whose text is not yet certain.

        Copies of the finders read the guessed text. If they find a stop, the run ends there, so the guess is right.
        """
        thought, stops = self._trial = self._trial or (copy(self.thought), copy(stops))
        stops.feed(thought.feed(guess, False)[1], False)
        if stops.found:
            self._feed(self._detokenizer.flush())
