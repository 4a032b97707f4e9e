"""`bad_words` and `allowed_token_ids` beside a grammar.

A banned token counts as one that the grammar rejects. So does a token after which the grammar would force banned text,
such as the first letter of a banned choice, since the answer could not go on from there.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from unmask.sampler.grammar.parser import Parser
from unmask.sampler.grammar.vocabulary import Mask, Vocabulary, has_token

if TYPE_CHECKING:
    from unmask.sampler.processors.bad_words import BadWords

MAX_LOOKED_PAST = 256  # Where the grammar allows more tokens than this, what follows each is not looked at.


class TokenBans:
    """It holds nothing of one answer's, so a request's answers share it. `before` is always an answer's tokens."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        allowed: Collection[int] | None,
        words: "BadWords | None",
        stop_ids: Collection[int],
    ) -> None:
        self._vocabulary, self._words = vocabulary, words
        self._single = frozenset(words.single_tokens if words else ())
        tokens = range(len(vocabulary.texts))
        self._permitted = vocabulary.mask_of(allowed or tokens) & ~vocabulary.mask_of(self._single)
        self._permitted |= vocabulary.mask_of(token for token in stop_ids if token in tokens)
        self._bytes = frozenset(b"".join(vocabulary.texts[token] for token in allowed) if allowed else range(256))

    def read(self, parser: Parser, before: list[int], tokens: list[int]) -> int:
        """As `Parser.read`, but it also stops before a token that `restrict` would take out."""
        before = before[-self._reach :]
        for count, token in enumerate(tokens):
            if parser.ended or self._rejects(parser, before, token) or not parser.read([token]):
                return count
            before.append(token)
        return len(tokens)

    def restrict(self, parser: Parser, before: list[int], mask: Mask) -> None:
        """Takes the banned tokens out of the matcher's mask."""
        before = before[-self._reach :]
        mask &= self._permitted
        banned = self._completing(before)
        candidates = np.flatnonzero(np.unpackbits(mask & self._vocabulary.unspaced, bitorder="little"))
        if len(candidates) <= MAX_LOOKED_PAST:
            banned += (token for token in candidates.tolist() if self._is_doomed(parser, before, token))
        mask &= ~self._vocabulary.mask_of(banned)

    @property
    def _reach(self) -> int:
        """How many of the last tokens matter."""
        return 1 + (self._words.reach if self._words else 0)

    def _completing(self, before: list[int]) -> list[int]:
        return list(self._words.completing(before, len(before))) if self._words else []

    def _rejects(self, parser: Parser, before: list[int], token: int) -> bool:
        if not has_token(self._permitted, token) or token in self._completing(before):
            return True
        if not self._is_doomed(parser, before, token):
            return False
        mask = np.empty_like(self._permitted)
        parser.matcher.fill(mask)
        self.restrict(parser, before, mask)
        return not has_token(mask, token)

    def _is_doomed(self, parser: Parser, before: list[int], token: int) -> bool:
        """Whether the text that is forced after the token has a bad word, or a byte that no allowed token has."""
        after, texts = parser.copy(), self._vocabulary.texts
        if not (after.read([token]) and (forced := after.forced_text())):
            return False
        if not self._bytes.issuperset(forced):
            return True
        written = b"".join(texts[each] for each in before)
        return self._count_words(written + texts[token] + forced) > self._count_words(written)

    def _count_words(self, text: bytes) -> int:
        """How many bad words the tokenizer would spell in the text."""
        if not self._words:
            return 0
        tokens = self._vocabulary.spell(text)
        return sum(token in self._single for token in tokens) + len(list(self._words.ends(tokens)))
