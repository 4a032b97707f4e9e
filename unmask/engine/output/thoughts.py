"""Parts the thought with which a chat model begins its turn from the answer that follows."""

from dataclasses import replace
from enum import IntEnum

from unmask.config.tags import ThoughtTags
from unmask.engine.output.stops import overlap
from unmask.models.tokenizer import Tokenizer

KNOWN_TAGS = (ThoughtTags("<|channel>", "<channel|>", "thought"), ThoughtTags("<think>", "</think>"))


def thought_tags(tokenizer: Tokenizer, rendered: str, call_tags: tuple[str, ...] = ()) -> ThoughtTags | None:
    """The model's tags, if it has any, as they stand at the end of a rendered conversation."""
    template = str(tokenizer.pretrained.chat_template)
    call = call_tags[0] if call_tags else ""
    for tags in KNOWN_TAGS:
        if tokenizer.id_of(tags.closer) is not None or tags.closer in template or tags.opener in template:
            return replace(tags, opened=rendered.rstrip().endswith(tags.opener + tags.label), call=call)
    return None


class _Phase(IntEnum):
    START = 0  # it may yet be a thought
    LABEL = 1
    THOUGHT = 2
    GAP = 3  # the space between the closer and the answer
    ANSWER = 4


_ANSWER = _Phase.ANSWER  # Looking up an enum's member is slow, and every streamed piece asks for this one.


class ThoughtSplitter:
    """Tags are found in the text, so they may be one token or several. Without tags, all is answer."""

    def __init__(self, tags: ThoughtTags | None) -> None:
        self.closed = False  # by its closer or a call
        self._tags = tags or ThoughtTags("", "")
        self._phase = _Phase.ANSWER if tags is None else _Phase.THOUGHT if tags.opened else _Phase.START
        self._held = ""
        self._has_text = False

    @property
    def is_open(self) -> bool:
        return _Phase.LABEL <= self._phase <= _Phase.THOUGHT

    @property
    def is_over(self) -> bool:
        return self._phase is _ANSWER

    def awaits(self, tag: str) -> bool:
        """Whether this tag would now open or close the thought."""
        if self._phase == _Phase.START:
            return tag == self._tags.opener and not self._held.strip()
        return tag == self._tags.closer and self.is_open

    def feed(self, piece: str, last: bool) -> tuple[str, str]:
        """What a piece adds to the thought and to the answer."""
        if self.is_over:
            return "", piece
        tags, text, thought = self._tags, self._held + piece, ""
        if self._phase == _Phase.START:
            if text.lstrip().startswith(tags.opener):
                self._phase, text = _Phase.LABEL, text.lstrip().removeprefix(tags.opener)
            elif last or not tags.opener.startswith(text.lstrip()):
                self._phase = _Phase.ANSWER
        if self._phase == _Phase.LABEL and (text == tags.label or not tags.label.startswith(text)):
            self._phase, text = _Phase.THOUGHT, text.removeprefix(tags.label)
        if self._phase == _Phase.THOUGHT:
            thought, text = self._think(text, last)
        if self._phase == _Phase.GAP and (text := text.lstrip()):
            self._phase = _Phase.ANSWER
        answer, self._held = (text, "") if self.is_over else ("", text)
        return thought, answer

    def _think(self, text: str, last: bool) -> tuple[str, str]:
        """What is surely thought, and the rest. A thought has no white space at either end."""
        closer, call = self._tags.closer, self._tags.call
        thought, _, rest = text.partition(closer)
        if call and call in thought:
            thought = thought.partition(call)[0]
            rest = text[len(thought) :]
        self.closed = thought != text
        if self.closed or last:
            self._phase, thought = _Phase.GAP, thought.rstrip()
        else:
            thought = text[: len(text) - overlap(text, [closer, call or closer])].rstrip()
            rest = text[len(thought) :]
        thought = thought if self._has_text else thought.lstrip()
        self._has_text |= bool(thought)
        return thought, rest
