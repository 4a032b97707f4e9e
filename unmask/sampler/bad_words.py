"""Which tokens would complete a bad word, wherever in it the missing position is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence


class BadWords:
    """The token sequences that a request's `bad_words` are spelled with."""

    def __init__(self, spellings: Iterable[Sequence[int]]) -> None:
        words = [list(word) for word in dict.fromkeys(map(tuple, spellings)) if word]
        self.single_tokens = [word[0] for word in words if len(word) == 1]
        self.reach = max(map(len, words), default=1) - 1  # how far from a position its word can extend
        # The places in the longer words, by the token before. A word's first place goes by the token after.
        self._after: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        self._before: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for word in words:
            for place in range(1, len(word)):
                self._after[word[place - 1]].append((word, place))
            if len(word) > 1:
                self._before[word[1]].append((word, 0))

    def near(self, positions: Sequence[int], tokens: list[int], answer: range) -> tuple[int, list[int]]:
        """The start, and a copy, of the answer's tokens that can be in one word with any of these positions."""
        start = max(min(positions) - self.reach, answer.start)
        return start, tokens[start : min(max(positions) + self.reach + 1, answer.stop)]

    def completing(self, tokens: list[int], at: int) -> Iterator[int]:
        """The tokens that would make a word of several with those around index `at`, which may be past the end."""
        places = self._after.get(tokens[at - 1], []) if 0 < at <= len(tokens) else []
        if at + 1 < len(tokens):
            places = places + self._before.get(tokens[at + 1], [])
        for word, place in places:
            start = at - place
            if (
                start >= 0
                and tokens[start:at] == word[:place]
                and tokens[at + 1 : start + len(word)] == word[place + 1 :]
            ):
                yield word[place]

    def ends(self, tokens: list[int]) -> Iterator[int]:
        """The indices at which a word of several tokens ends."""
        for at in range(1, len(tokens)):
            if tokens[at] in self.completing(before := tokens[max(at - self.reach, 0) : at], len(before)):
                yield at
