"""Decodes tokens as they arrive, into pieces that join to what `tokenizer.decode` gives for all of them."""

from codecs import IncrementalDecoder, getincrementaldecoder
from collections.abc import Collection, Sequence
from itertools import filterfalse

from unmask.models.tokenizer import Tokenizer

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
LOOK_BACK = 16  # tokens. The last four are enough to tell whether a text ends in a whole character


class Detokenizer:
    """Tokens wait until no later one can change their text.

    Under a byte-level tokenizer, that is when the text ends in a whole character. Under a byte-fallback one, it is when
    a run of byte tokens ends: one stray byte turns every byte of its run into U+FFFD, whole characters included.
    The library's `DecodeStream` does not wait for that, and raises.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, kept: Collection[str] = ()) -> None:
        """The special tokens that are spelled as in `kept` are not skipped."""
        self.hidden = tokenizer.special_tokens if skip_special_tokens else {}
        if kept:
            self.hidden = {token: spelling for token, spelling in self.hidden.items() if spelling not in kept}
        self.waiting: list[int] = []
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens and not kept  # `add` leaves out the hidden ones itself
        self._token_bytes = tokenizer.token_bytes if tokenizer.is_byte_level else None
        self._bytes = tokenizer.byte_tokens
        self._before, self._before_length = tokenizer.lead_in  # the last token decoded, and its text's length
        self._run: IncrementalDecoder | None = None  # follows the waiting byte tokens, while they are valid

    def add(self, ids: Sequence[int]) -> str:
        """Takes tokens, and returns the text that has become certain."""
        waiting, old = self.waiting, len(self.waiting)
        waiting += filterfalse(self.hidden.__contains__, filter(self._tokenizer.has_token, ids))
        for end in range(len(waiting), old, -1):
            # Nearly always the tokens make whole text. If not, the last few decide it, so that a long wait does not
            # decode all of its tokens again at each one.
            is_first_try = not old and end == len(waiting)
            start, last = 0 if is_first_try else max(end - LOOK_BACK, 0), waiting[end - 1]
            text = self._decode(waiting[start:end])
            if last not in self._bytes if self._bytes else not text.endswith(REPLACEMENT):
                text = self._decode(waiting[:end]) if start else text
                if not self._token_bytes:
                    self._before, self._before_length = [last], len(self._tokenizer.decode([last], self._skip))
                del waiting[:end]
                return text
        return ""

    def flush(self) -> str:
        """The text of the waiting tokens, as it reads if nothing follows them."""
        if not self.waiting:
            return ""
        text = self._decode(self.waiting)
        self._before, self._before_length = self._tokenizer.lead_in
        self.waiting = []
        return text

    def guess(self, token: int) -> str:
        """The character that the token just added completes within a run of byte tokens, if the run is still valid."""
        if token not in self._bytes:
            return ""
        if len(self.waiting) == 1:
            self._run = getincrementaldecoder("utf-8")()
        try:
            return self._run.decode(self._bytes[token]) if self._run else ""
        except UnicodeDecodeError:
            self._run = None
            return ""

    def _decode(self, ids: list[int]) -> str:
        """The text of tokens that are not hidden. Joining bytes is several times as fast as calling the tokenizer."""
        if self._token_bytes:
            return b"".join(map(self._token_bytes, ids)).decode(errors="replace")
        # They are decoded after the last token, since a token's spacing can depend on the one before it.
        return self._tokenizer.decode(self._before + ids, self._skip)[self._before_length :]
