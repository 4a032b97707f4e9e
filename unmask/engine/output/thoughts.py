"""Parts the thought with which a chat model begins its turn from the answer that follows."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache

from unmask.decoders.prompt import ThoughtTags
from unmask.engine.output.text import TextStream, overlap
from unmask.models.tokenizer import Tokenizer

KNOWN_TAGS = (ThoughtTags("<|channel>", "<channel|>", "thought"), ThoughtTags("<think>", "</think>"))


def thought_tags(tokenizer: Tokenizer, rendered: str) -> ThoughtTags | None:
    """The model's tags, if it has any, as they stand at the end of a rendered conversation."""
    template = str(tokenizer.pretrained.chat_template)
    for tags in KNOWN_TAGS:
        if tokenizer.id_of(tags.closer) is not None or tags.closer in template or tags.opener in template:
            return replace(tags, opened=rendered.rstrip().endswith(tags.opener + tags.label))
    return None


class _Phase(IntEnum):
    START = 0  # it may yet be a thought
    LABEL = 1
    THOUGHT = 2
    GAP = 3  # the space between the closer and the answer
    ANSWER = 4


class ThinkingStream(TextStream):
    """`reasoning` too only grows. Tags are found in the text, so they may be one token or several."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool, tags: ThoughtTags
    ) -> None:
        super().__init__(tokenizer, stops, skip_special_tokens=False, streaming=True)
        self._tags = tags
        self._hidden = _special_tokens(tokenizer) if skip_special_tokens else {}
        self._phase = _Phase.THOUGHT if tags.opened else _Phase.START
        self._held = ""
        self._taken = 0

    def add(self, ids: list[int]) -> int:
        for count, token in enumerate(ids, 1):
            before = self._phase
            if token not in self._hidden or self._hidden[token] == self._awaited_tag():
                super().add([token])
            self._taken += 1
            if {before, self._phase} & {_Phase.LABEL, _Phase.THOUGHT}:
                self.thought_tokens = self._taken
            if self.stop is not None:
                return count
        return len(ids)

    def _awaited_tag(self) -> str | None:
        if self._phase == _Phase.START:
            return self._tags.opener
        return self._tags.closer if self._phase <= _Phase.THOUGHT else None

    def _answer_part(self, piece: str, last: bool) -> str:
        tags, text = self._tags, self._held + piece
        if self._phase == _Phase.START:
            if text.lstrip().startswith(tags.opener):
                self._phase, text = _Phase.LABEL, text.lstrip().removeprefix(tags.opener)
            elif last or not tags.opener.startswith(text.lstrip()):
                self._phase = _Phase.ANSWER
        if self._phase == _Phase.LABEL and (text == tags.label or not tags.label.startswith(text)):
            self._phase, text = _Phase.THOUGHT, text.removeprefix(tags.label)
        if self._phase == _Phase.THOUGHT:
            text = self._think(text, last)
        if self._phase == _Phase.GAP and (text := text.lstrip()):
            self._phase = _Phase.ANSWER
        answer, self._held = (text, "") if self._phase == _Phase.ANSWER else ("", text)
        return answer

    def _think(self, text: str, last: bool) -> str:
        """Adds what is surely thought to `reasoning`, and returns the rest."""
        thought, closed, rest = text.partition(self._tags.closer)
        self.thought_closed = bool(closed)
        if closed or last:
            self._phase, thought = _Phase.GAP, thought.rstrip()
        else:
            thought = text[: len(text) - overlap(text, [self._tags.closer])].rstrip()
            rest = text[len(thought) :]
        self.reasoning = self.reasoning + thought if self.reasoning else thought.lstrip() or None
        return rest


@lru_cache(maxsize=4)
def _special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {i: token.content for i, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
