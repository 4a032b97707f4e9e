"""Turns settled tokens into text, and finds stop strings in it."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from unmask.models.tokenizer import Tokenizer


class TextStream:
    """`text` only ever grows, and ends the same however the tokens arrive."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool, streaming: bool) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._skip = skip_special_tokens
        self._ids = list(tokenizer.lead_in[0])
        # Without a reader or a stop string, one decode at the end is all it takes.
        self._stream = DecodeStream(self._ids, skip_special_tokens) if stops or streaming else None
        self._decoded = ""
        self._seen = 0  # characters decoded, in the answer or not
        self._closed = False
        self.reasoning: str | None = None
        self.thought_tokens = 0  # tags included
        self.thought_closed = False
        self.stop: str | None = None  # the stop string that ended it

    @property
    def text(self) -> str:
        """All that is certain: an unfinished character, or what may be the start of a stop string, is held back."""
        if self._closed:
            return self._decoded
        return self._decoded[: len(self._decoded) - overlap(self._decoded, self._stops)]

    def add(self, ids: list[int]) -> int:
        """Returns how many of the tokens it took: fewer than all if one completes a stop string."""
        if self._stream is None:
            self._ids += ids
            return len(ids)
        for count, token in enumerate(ids, 1):
            self._ids.append(token)
            piece = self._stream.step(self._tokenizer.backend, token) or ""
            self._seen += len(piece)
            self._extend(self._answer_part(piece, last=False))
            if self.stop is not None:
                return count
        return len(ids)

    def close(self) -> None:
        if not self._closed:
            whole = self._tokenizer.decode(self._ids, self._skip)
            self._extend(self._answer_part(whole[self._tokenizer.lead_in[1] + self._seen :], last=True))
            self._closed = True

    def _answer_part(self, piece: str, last: bool) -> str:
        """What a newly decoded piece adds to the answer."""
        return piece

    def _extend(self, piece: str) -> None:
        old = len(self._decoded)
        self._decoded += piece
        places = ((self._decoded.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        if found := [(place, stop) for place, stop in places if place >= 0]:
            place, self.stop = min(found)
            self._decoded = self._decoded[:place]
            self._closed = True


def overlap(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of the markers."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest
