"""`bad_words`: a processor bans the token that would complete a word, and a mixin checks tokens written together.

A word of one token is banned everywhere, by `TokenBias`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from unmask.errors import ParameterError
from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.output import SampleOutput
from unmask.sampler.processors.base import Bans, RequestRows
from unmask.sampler.sampler import SamplerMixin


class BadWords:
    """The token sequences that a request's `bad_words` are spelled with."""

    def __init__(self, spellings: Iterable[Sequence[int]]) -> None:
        words = [list(word) for word in dict.fromkeys(map(tuple, spellings)) if word]
        self.single_tokens = [word[0] for word in words if len(word) == 1]
        self.reach = max(map(len, words), default=1) - 1  # how far from a position its word can extend
        # Each (word, index in it) of the longer words, under the token before it. Index 0 is under the token after it.
        self._after: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        self._before: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for word in words:
            for place in range(1, len(word)):
                self._after[word[place - 1]].append((word, place))
            if len(word) > 1:
                self._before[word[1]].append((word, 0))

    @classmethod
    def spell(cls, words: Sequence[str] | None, encode: Callable[..., list[int]]) -> "BadWords | None":
        """Tokenizes each word twice: as it is after a space, and as it is after a quote or a line break."""
        if not words:
            return None
        texts = [space + word.lstrip() for word in words for space in ("", " ")]
        try:
            return cls(encode(text, add_special_tokens=False, continues=True) for text in texts)
        except ParameterError:
            raise ParameterError("bad_words", "bad_words must be valid Unicode, and shorter than the context") from None

    def near(self, positions: Sequence[int], tokens: list[int], answer: range) -> tuple[int, list[int]]:
        """A copy of the answer's tokens that could share a word with these positions, after the copy's start."""
        start = max(min(positions) - self.reach, answer.start)
        return start, tokens[start : min(max(positions) + self.reach + 1, answer.stop)]

    def completing(self, tokens: list[int], at: int) -> Iterator[int]:
        """The tokens that would complete a longer word if put at index `at`, which may be past the end."""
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


class BadWordEndings(Bans):
    """Bans each token that would complete a word with the tokens already on either side of it."""

    order = 30

    def start(self, request: SampleRequest) -> BadWords | None:
        return request.bad_words if request.bad_words and request.bad_words.reach else None

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        request, words, first, end = user
        positions, block = batch.positions[first:end].tolist(), batch.blocks[batch.block_of[first]]
        # At its frontier a grammar bans the words itself, since the tokens after that may be taken back.
        frontier = request.num_verified_tokens if request.guided else None
        if block.keeps_best:  # a canvas holds noise, so its decoder finds the words
            yield from ((first + at - positions[0], token) for at, token in block.banned or () if at != frontier)
            return
        start, tokens = words.near(positions, request.tokens, request.answer)
        for proposal, position in enumerate(positions, first):
            if position < request.answer.stop and position != frontier:
                yield from ((proposal, token) for token in words.completing(tokens, position - start))


class BadWordsMixin(SamplerMixin):
    """Takes a step's writes from left to right, and withholds each that would complete a word.

    The logits processor has checked each against the tokens that were there before, so the first is never withheld.
    """

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        super().postprocess(batch, output)
        blocks = batch.blocks
        numbers = [number for number, block in enumerate(blocks) if block.request.bad_words and not block.keeps_best]
        written = np.flatnonzero(output.written()) if numbers else batch.starts[:0]
        for request, group in groupby(numbers, lambda number: blocks[number].request):
            own = list(group)
            first, last = written.searchsorted(batch.starts[[own[0], own[-1] + 1]])
            if last - first > 1 and request.bad_words and request.bad_words.reach:
                _withhold(request.bad_words, request, written[first:last].tolist(), output)


def _withhold(words: BadWords, request: SampleRequest, proposals: list[int], output: SampleOutput) -> None:
    positions, answer = output.batch.positions[proposals].tolist(), request.answer
    start, tokens = words.near(positions, request.tokens, answer)
    for position, token, proposal in sorted(zip(positions, output.tokens[proposals].tolist(), proposals, strict=True)):
        if position >= answer.stop:
            return
        if token in words.completing(tokens, position - start):
            output.accepted[proposal] = output.edited[proposal] = False
        else:
            tokens[position - start] = token
