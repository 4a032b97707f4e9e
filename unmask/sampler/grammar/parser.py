"""Reads one answer's tokens from left to right, and says which may come next."""

from collections.abc import Hashable
from copy import copy
from enum import Enum, auto
from typing import NamedTuple, Self

from unmask.config.tags import ThoughtTags
from unmask.sampler.grammar.matcher import Grammar, Matcher
from unmask.sampler.grammar.meter import Meter
from unmask.sampler.grammar.schema import MAX_WHITESPACE
from unmask.sampler.grammar.vocabulary import SPECIAL, Mask

JSON_WHITESPACE = b" \t\n\r"
MAX_HIDDEN = 64  # tokens of an answer that the grammar does not name, and the text does not show


class Framing(NamedTuple):
    """What stands around the text that the grammar describes."""

    stop_ids: frozenset[int]
    stop_id: int  # the one to write when nothing else may follow
    tags: ThoughtTags | None  # set if the output takes a leading thought out of the text
    skip_special_tokens: bool
    call_tags: tuple[str, ...] = ()  # special tokens that are never skipped


class _Phase(Enum):
    START = auto()  # nothing rules out a thought yet, or nothing but white space has come
    THOUGHT = auto()
    GAP = auto()  # the output drops the white space after a thought
    ANSWER = auto()
    PADDING = auto()  # white space after a whole answer


class Parser:
    """It finds a thought in the text, as `ThoughtSplitter` does, so the grammar reads just what becomes the answer."""

    def __init__(self, grammar: Grammar, framing: Framing, meter: Meter) -> None:
        self._grammar, self._framing, self._vocabulary = grammar, framing, grammar.vocabulary
        self._meter = meter
        self.matcher = Matcher(grammar, meter)
        tags = framing.tags
        self._opener, self._closer = (tags.opener.encode(), tags.closer.encode()) if tags else (b"", b"")
        self._call = tags.call.encode() if tags else b""
        self._phase = _Phase.START if tags or grammar.padded else _Phase.ANSWER
        if tags and tags.opened:
            self._phase = _Phase.THOUGHT
        self._held = b""  # the text of this phase; of a thought, only its end
        self._opening = False  # only the rest of the opener can follow what is held
        self._hidden = 0
        self.ended = False  # it has read the stop token

    def copy(self) -> Self:
        other = copy(self)
        other.matcher = self.matcher.copy()
        return other

    def read(self, tokens: list[int]) -> int:
        """How many it took. It stops after a stop token, or before one that it rejects, which changes nothing."""
        stop_ids, count = self._framing.stop_ids, 0
        while count < len(tokens) and not self.ended:
            if self._phase is _Phase.ANSWER:
                text = tokens[count:]
                if stops := stop_ids.intersection(text):
                    del text[min(map(text.index, stops)) :]
                count += self.matcher.read(text)
                if count == len(tokens):
                    break
            if not self._read_edge(tokens[count]):
                break
            count += 1
        return count

    def forced(self, strict: bool) -> list[int]:
        """The tokens that must come next. If `strict`, there is no more thought or padding: a thought is closed."""
        if self._phase is _Phase.THOUGHT or self._opening:
            tag, text = self._opener if self._opening else self._closer, self._held.lstrip()
            written = next(size for size in reversed(range(len(tag))) if text.endswith(tag[:size]))
            whole = None if written else self._vocabulary.named.get(tag)
            return [] if not strict else self._vocabulary.spell(tag[written:]) if whole is None else [whole]
        if self._phase is _Phase.PADDING or (tokens := self.matcher.forced()) is None:
            lenient = self._grammar.padded or self._phase is not _Phase.ANSWER
            return [self._framing.stop_id] if strict or not lenient else []
        return tokens if strict or self._phase is _Phase.ANSWER else []

    def mask_key(self) -> Hashable | None:
        """Like the matcher's, with what `restrict` depends on."""
        if self._phase is not _Phase.ANSWER and self._is_outside():
            return None
        key = self.matcher.mask_key()
        return None if key is None else (self._grammar.id, self._framing.stop_ids, self._skips_space(), key)

    def forced_text(self) -> bytes:
        """The bytes that must come next. Within a thought there are none."""
        return self.matcher.forced_text() if self._phase is _Phase.ANSWER else b""

    def restrict(self, mask: Mask, too_short: bool) -> None:
        """Turns the matcher's mask into that of the tokens that may come next when there is no thought or padding.

        An answer that is `too_short` may stop only if nothing else can follow.
        """
        if self._is_outside():
            mask[:] = self._vocabulary.mask_of(self.forced(True)[:1])
            return
        if self._skips_space():
            mask &= self._vocabulary.unspaced
        accepting, bits = self.matcher.is_accepting(), mask.data  # NumPy is slow for single bytes.
        for token in self._framing.stop_ids:
            byte, bit = token >> 3, 1 << (token & 7)
            allowed = accepting or (bits[byte] & bit and self._closes(token))
            bits[byte] = bits[byte] | bit if allowed else bits[byte] & ~bit
        if too_short:
            others = mask & ~self._vocabulary.mask_of([*self._framing.stop_ids, self._vocabulary.eos_token_id])
            mask[:] = others if others.any() else mask

    def _read_edge(self, token: int) -> bool:
        """Reads a token that is not simply the grammar's next."""
        if token in self._framing.stop_ids:
            if (
                self._phase is _Phase.THOUGHT
                or self._opening
                or not (self.matcher.is_accepting() or self._closes(token))
            ):
                return False
            self.ended = True
            return True
        if self._phase in (_Phase.ANSWER, _Phase.PADDING):
            return self._skip(token) or (self._grammar.padded and self._pad(self._vocabulary.texts[token]))
        text = self._shown(token)
        if self._phase is _Phase.THOUGHT:
            is_call = self._call and self._vocabulary.tokens[token] == SPECIAL + self._call
            return self._open_call(token) if is_call else self._think(self._held + text)
        if (
            self._phase is _Phase.START
            and self._opener
            and (begun := _lstrip(self._held + text)).startswith(self._opener)
        ):
            return self._think(begun[len(self._opener) :])
        if not self._vocabulary.texts[token]:  # a special token, which the grammar may name
            if self._opening or not self.matcher.read([token]):
                return self._skip(token)
            self._phase, self._held = _Phase.ANSWER, b""
            return True
        return self._begin(self._phase, self._held + text, token)

    def hides(self, token: int) -> bool:
        """Whether the token would leave the output as it is."""
        hidden = self._framing.skip_special_tokens and token in self._vocabulary.hidden
        if hidden and self._vocabulary.special[token] in self._framing.call_tags:
            return False
        return hidden and token not in self._framing.stop_ids and token != self._vocabulary.named.get(self._opener)

    def _skip(self, token: int) -> bool:
        if skipped := self._hidden < MAX_HIDDEN and self.hides(token):
            self._hidden += 1
        return skipped

    def _shown(self, token: int) -> bytes:
        """What the token adds to the text in which tags are looked for."""
        name = self._vocabulary.tokens[token].removeprefix(SPECIAL)
        awaited = self._closer if self._phase is _Phase.THOUGHT else self._opener
        shown = name == awaited or (not self._framing.skip_special_tokens and name in self._vocabulary.named)
        return self._vocabulary.texts[token] or (name if shown else b"")

    def _think(self, text: bytes) -> bool:
        thought, closer, rest = text.partition(self._closer)
        if self._call and self._call in thought:
            return self._begin(_Phase.GAP, text[thought.index(self._call) :])
        if closer:
            return self._begin(_Phase.GAP, rest)
        kept = max(len(self._closer), len(self._call))
        self._phase, self._held, self._opening = _Phase.THOUGHT, text[-kept:], False
        return True

    def _open_call(self, token: int) -> bool:
        """Reads the special token that opens a call in a thought. It is the answer's first."""
        matcher = Matcher(self._grammar, self._meter)
        if opened := bool(matcher.read([token])):
            self.matcher, self._phase, self._held = matcher, _Phase.ANSWER, b""
        return opened

    def _begin(self, phase: _Phase, text: bytes, token: int | None = None) -> bool:
        """Reads the answer's first bytes afresh, since a later byte can show that they were white space or a tag."""
        stripped = _lstrip(text)
        answer = stripped if phase is _Phase.GAP else text.lstrip(JSON_WHITESPACE) if self._grammar.padded else text
        may_open = phase is _Phase.START and self._opener.startswith(stripped)
        matcher = Matcher(self._grammar, self._meter)
        vocabulary = self._vocabulary
        tokens = [token] if token is not None and answer == vocabulary.texts[token] else vocabulary.spell_whole(answer)
        valid = tokens is not None and matcher.read(tokens) == len(tokens)
        # Where the opener is a token, the model would have written that.
        opening = not valid and may_open and bool(stripped) and self._opener not in self._vocabulary.named
        if not (valid or opening) or len(text) - len(answer) > MAX_WHITESPACE:
            return False
        undecided = may_open or not stripped.decode(errors="ignore")
        self.matcher, self._opening = matcher, opening
        self._phase, self._held = (phase, text) if undecided else (_Phase.ANSWER, b"")
        return True

    def _pad(self, text: bytes) -> bool:
        """Reads a token that may end JSON, and goes on with white space."""
        last = text.rstrip(JSON_WHITESPACE)
        padding = self._held + text[len(last) :]
        if last == text or len(padding) > MAX_WHITESPACE or (last and self._phase is _Phase.PADDING):
            return False
        matcher, tokens = self.matcher.copy(), self._vocabulary.spell_whole(last)
        if tokens is None or matcher.read(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        self.matcher, self._phase, self._held = matcher, _Phase.PADDING, padding
        return True

    def _is_outside(self) -> bool:
        """Whether the text is in a thought, its opener or padding, where the matcher has no say."""
        return self._opening or self._phase in (_Phase.THOUGHT, _Phase.PADDING)

    def _skips_space(self) -> bool:
        """Whether white space here would not be part of the answer."""
        if self._phase is _Phase.ANSWER or self._held.strip():
            return False
        return self._phase is _Phase.GAP or self._grammar.padded

    def _closes(self, stop_id: int) -> bool:
        """Whether the grammar itself ends with this stop token, as a tool call may."""
        if self._vocabulary.texts[stop_id]:  # the output would lack that text
            return False
        matcher = self.matcher.copy()
        return bool(matcher.read([stop_id])) and matcher.is_accepting()


def _lstrip(text: bytes) -> bytes:
    """Without the white space that `str.lstrip` drops."""
    return text.decode(errors="surrogateescape").lstrip().encode(errors="surrogateescape")
