"""Finds stop strings in a text that arrives in pieces."""

import re
from collections.abc import Mapping, Sequence

SURROGATES = range(0xD800, 0xE000)  # code points that decoded text never holds


class StopFinder:
    """Cuts a text at its first stop string.

    A stop string may spell a special token that the text hides. Such a token is fed as its character in `stand_ins`.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[int, str], keeps_stop: bool = False) -> None:
        self._keeps_stop = keeps_stop
        self.found: str | None = None
        self.armed = True  # otherwise a stop string that is completed passes as text
        joined = "\0".join(stops)
        named = sorted((token for token in hidden if hidden[token] in joined), key=lambda token: -len(hidden[token]))
        self.stand_ins = {token: chr(SURROGATES[i % len(SURROGATES)]) for i, token in enumerate(named)}
        self._erase = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._stops = {stop: stop for stop in stops}  # by the form in which the text would hold it
        if named:
            by_spelling = {hidden[token]: self.stand_ins[token] for token in named}
            spellings = re.compile("|".join(map(re.escape, by_spelling)))
            self._stops |= {spellings.sub(lambda match: by_spelling[match[0]], stop): stop for stop in stops}
        self._forms = list(self._stops)
        self._held = ""

    def feed(self, piece: str, last: bool) -> str:
        """The text that is now known to come before any stop. What may be the start of one is held back."""
        text = self._held + piece
        if self.armed and (places := [(text.index(f), stop, len(f)) for f, stop in self._stops.items() if f in text]):
            end, self.found, length = min(places)
            end += length if self._keeps_stop else 0
        else:
            end = len(text) - (0 if last else overlap(text, self._forms))
        self._held = text[end:]
        return text[:end].translate(self._erase) if self._erase else text[:end]


def overlap(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could complete to one of the markers."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest
