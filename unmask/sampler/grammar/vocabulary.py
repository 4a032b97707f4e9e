"""A tokenizer as a grammar sees it: the bytes that each token adds to the text."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

if TYPE_CHECKING:
    from unmask.models.tokenizer import Tokenizer

Mask = NDArray[np.uint8]  # token t is bit t % 8 of byte t // 8

CACHED_BYTES = 512  # the longest text whose tokens are remembered
SPECIAL = b"\xff"  # llguidance's prefix for a token that only its own name or id matches
# A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)).difference(_PRINTABLE)), 0x100))


def mask_bytes(vocab_size: int) -> int:
    """Whole 32-bit words, with room for llguidance's end-of-text token."""
    return (vocab_size // 32 + 1) * 4


def has_token(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Vocabulary:
    """The bytes come from the tokenizer's own decoder, so the parser reads what the user will.

    llguidance's end-of-text token is one past the model's, since each request has stop tokens of its own.
    """

    is_tokenizer_wrapper = True  # llguidance reads this, the two below, `tokens` and `eos_token_id`, and calls it
    bos_token_id = None
    special_token_ids = ()

    def __init__(self, tokenizer: "Tokenizer", size: int, reserved: Collection[int]) -> None:
        """The `reserved` tokens are never text, whatever the tokenizer says."""
        self._tokenizer = tokenizer
        texts = _texts(tokenizer, size)
        self.hidden = frozenset(token for token, text in enumerate(texts) if not text)  # by `skip_special_tokens`
        self.texts = [b"" if token in reserved else text for token, text in enumerate(texts)]
        name_of = tokenizer.backend.id_to_token
        self.special = {token: name_of(token) or f"<[{token}]>" for token, text in enumerate(self.texts) if not text}
        self.tokens = [text or SPECIAL + self.special[token].encode() for token, text in enumerate(self.texts)]
        self.tokens.append(SPECIAL + b"<[end]>")
        self.eos_token_id = size
        self._id_of = {text: token for token, text in enumerate(self.texts)}
        self.named = {added.content.encode(): i for i, added in tokenizer.backend.get_added_tokens_decoder().items()}
        self._longest = max(map(len, self.texts))
        firsts = (text.decode(errors="replace")[:1] for text in self.texts)
        self.unspaced = self.mask_of(token for token, first in enumerate(firsts) if not first.isspace())
        self.quoted = [token for token, text in enumerate(self.texts) if b'"' in text]
        self._spell_short = lru_cache(4096)(self._spell)
        self.compiled = LLTokenizer(self)  # type: ignore[arg-type]

    def __call__(self, text: str | bytes) -> list[int]:
        return self.spell(text.encode() if isinstance(text, str) else text)

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        flags = np.zeros(8 * mask_bytes(len(self.texts)), np.bool_)
        flags[list(tokens)] = True
        return np.packbits(flags, bitorder="little")

    def spell(self, text: bytes) -> list[int]:
        """Tokens for the text, or for as much of it as tokens can spell."""
        return self._spell_short(text) if len(text) <= CACHED_BYTES else self._spell(text)

    def spell_whole(self, text: bytes) -> list[int] | None:
        """None if the tokens cannot spell all of it."""
        tokens = self.spell(text)
        return tokens if sum(len(self.texts[token]) for token in tokens) == len(text) else None

    def _spell(self, text: bytes) -> list[int]:
        """The tokenizer's own tokens if they give this text back, or else the longest that match, as far as any do."""
        for lead in ("", "\n"):  # some tokenizers put a space before a text's first word
            tokens = self._tokenizer.encode(lead + text.decode(errors="replace"), add_special_tokens=False)
            for start in range(3):
                if b"".join(self.tokens[token] for token in tokens[start:] if token < len(self.texts)) == text:
                    return tokens[start:]
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._id_of), None)) is None:
                break
            tokens.append(self._id_of[text[start:end]])
            start = end
        return tokens


def _texts(tokenizer: "Tokenizer", size: int) -> list[bytes]:
    """Special tokens have none, nor has the padding past the tokenizer's vocabulary."""
    lead_in, length = tokenizer.lead_in
    pieces = tokenizer.backend.decode_batch([[*lead_in, token] for token in range(size)], skip_special_tokens=True)
    return [bytes_of(tokenizer, token, piece[length:]) for token, piece in enumerate(pieces)]


def bytes_of(tokenizer: "Tokenizer", token: int, piece: str) -> bytes:
    """The bytes of a token whose text is `piece`, even if it holds a part of a character."""
    if "\ufffd" not in piece:
        return piece.encode()
    if token in tokenizer.byte_tokens:
        return tokenizer.byte_tokens[token]
    name = tokenizer.backend.id_to_token(token)
    return piece.encode() if "\ufffd" in name else name.translate(_BYTE_OF).encode("latin-1", errors="replace")
