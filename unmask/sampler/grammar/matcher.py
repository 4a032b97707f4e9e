"""Follows one answer with llguidance, so that nothing which other answers do can change its result.

The answers of a grammar share a lexer, which they build as they go, since most of a mask's cost lies in that. A lexer
that reaches its limit stops working for them all. Each then moves to a new one, and reads its tokens again. An answer
fails only if it breaks a new lexer of the largest size by itself.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from time import perf_counter
from typing import Any, Self, TypeVar

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from unmask.sampler.grammar.limits import LEXER_SIZES, complaint, new_matcher, rehearse
from unmask.sampler.grammar.meter import SHORT_SECONDS, Meter
from unmask.sampler.grammar.source import Source
from unmask.sampler.grammar.vocabulary import SPECIAL, Mask, Vocabulary, has_token

MAX_SECONDS = 0.25  # of CPU for one call, which cannot be interrupted and for which the whole batch waits
MAX_SHARED_TOKENS = 16  # Without a place, only answers with the same tokens share a mask, and only so far.
PLACED_BYTES = 64  # of text that an outline follows in one call
STATE_BYTES = 2048  # about the most that one state of a lexer takes

T = TypeVar("T")
# What may follow an answer's text: whether it is whole, the forced tokens, and whether any bytes may be forced.
_Outlook = tuple[bool, list[int] | None, bool]


class GrammarError(RuntimeError):
    """An answer cannot be brought to a valid end."""


class Lexer:
    """One compilation of a grammar."""

    def __init__(self, vocabulary: Vocabulary, source: Source, size: int) -> None:
        self.size = size
        self.start = new_matcher(vocabulary.compiled, source.text, size)  # It never reads.
        self.replayed = 0  # the bytes that answers have read again when they moved here
        first = self.start.deep_copy()
        self.first_mask = np.frombuffer(first.compute_bitmask(), np.uint8)
        self._first = [int(np.unpackbits(self.first_mask, bitorder="little").argmax())]  # a token that it allows
        self._begins_with_text = not vocabulary.tokens[self._first[0]].startswith(SPECIAL)
        self.problem = complaint(first) or complaint(rehearse(self.start))
        self.is_broken = bool(self.problem)

    def check(self) -> bool:
        """Whether it still works. A broken lexer rejects all text, and llguidance does not always report that."""
        if self._begins_with_text:  # This is quicker, but a special token would pass without the lexer.
            self.is_broken |= not self.start.validate_tokens(self._first)
        else:
            self.is_broken |= not self.start.deep_copy().consume_token(self._first[0])
        return not self.is_broken


class Grammar:
    """A compiled grammar. Once it is made, only the engine's thread uses its lexers."""

    def __init__(
        self, vocabulary: Vocabulary, source: Source, padded: bool, is_small: bool, on_growth: Callable[[], None]
    ) -> None:
        """A grammar that is not small is slow to compile, so it has lexers of the largest size, and a spare one."""
        self.vocabulary, self.keys, self.outline = vocabulary, source.keys, source.outline
        self.can_force = source.can_force
        self.id = object()  # names it without keeping it alive
        self.padded = padded  # white space may stand before and after it, as around JSON
        self._source, self._on_growth = source, on_growth
        self.lexer = Lexer(vocabulary, source, LEXER_SIZES[0 if is_small else -1])
        if self.lexer.is_broken and is_small:
            self.lexer = Lexer(vocabulary, source, LEXER_SIZES[-1])
        self._spare = None if is_small or self.lexer.is_broken else self._compile_spare()

    def lexer_for(self, replayed: int) -> tuple[Lexer, bool]:
        """A lexer with room for an answer that has read so many bytes, and whether it is new."""
        lexer = self.lexer
        if is_new := lexer.is_broken or bool(replayed and lexer.replayed + replayed > lexer.size // 2):
            if self._spare:
                self.lexer, self._spare = self._spare.result(), self._compile_spare()
            else:
                size = next((size for size in LEXER_SIZES if size > lexer.size), lexer.size)
                self.lexer = Lexer(self.vocabulary, self._source, size)
                self._on_growth()
        self.lexer.replayed += replayed
        return self.lexer, is_new

    def _compile_spare(self) -> Future[Lexer]:
        """Starts on the next lexer in another thread, so that the engine need not wait when this one is full."""
        pool = ThreadPoolExecutor(1, "unmask-lexer")
        spare = pool.submit(Lexer, self.vocabulary, self._source, LEXER_SIZES[-1])
        pool.shutdown(wait=False)
        return spare


class Matcher:
    """It takes a lexer when it is first used, so a waiting answer holds none. Any call may raise `GrammarError`."""

    def __init__(self, grammar: Grammar, meter: Meter) -> None:
        self._grammar, self._meter = grammar, meter
        self._lexer: Lexer | None = None
        self._inner: LLMatcher
        self._tokens: list[int] = []
        self._tail = b""  # the end of the text, if the grammar has keys to watch
        self._outlook: _Outlook | None = None  # None until it is asked for
        self._place: Any = grammar.outline and grammar.outline.start  # None once it is lost
        self._seen, self._unplaced = 0, b""  # The first so many tokens lead to `_place`, but for these last bytes.

    def copy(self) -> Self:
        other = copy(self)
        other._tokens = self._tokens.copy()
        if self._lexer:
            other._inner = self._inner.deep_copy()
        return other

    def leave_lexer(self) -> None:
        """Lets its lexer be freed. It would take another if it were used again."""
        if self._lexer:
            self._lexer = None
            del self._inner

    def read(self, tokens: list[int]) -> int:
        """Reads tokens up to the first that the grammar rejects, and returns how many it took."""
        if not (keys := self._grammar.keys).names:
            return self._consume(tokens)
        texts = self._grammar.vocabulary.texts
        pieces = [texts[token] for token in tokens]
        if b"\\u" not in self._tail + b"".join(pieces):
            count = self._consume(tokens)
            self._tail = (self._tail + b"".join(pieces[:count]))[-keys.reach :]
            return count
        for count, token in enumerate(tokens):
            if self._hides_key(token) or not self._consume([token]):
                return count
            self._tail = (self._tail + texts[token])[-keys.reach :]
        return len(tokens)

    def is_accepting(self) -> bool:
        """Whether the text so far is a whole answer."""
        return (self._outlook or self._look())[0]

    def forced(self) -> list[int] | None:
        """The tokens that must come next. None if the answer has to end here."""
        return (self._outlook or self._look())[1]

    def mask_key(self) -> Hashable | None:
        """The grammar's answers that have equal keys have the same mask. None if no other is likely to."""
        tokens = self._tokens
        if self._place is None or (place := self._find_place()) is None:
            return tuple(tokens) if len(tokens) <= MAX_SHARED_TOKENS else None
        if (self._outlook or self._look())[2]:  # The last token bears on how forced text is spelled.
            return place, tuple(tokens[-1:])
        return (place,)

    def forced_text(self) -> bytes:
        """The bytes that must come next, up to any special token."""
        if not self._grammar.can_force:
            return b""
        return self._call(lambda inner: inner.deep_copy().compute_ff_bytes()).partition(SPECIAL)[0]

    def fill(self, mask: Mask) -> None:
        """Sets the bits of the tokens that may come next."""
        self._call(lambda inner: inner.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes))
        self._ban_hidden_keys(mask)

    @staticmethod
    def fill_together(executor: LLExecutor, matchers: dict[int, "Matcher"], masks: Mask) -> list[int]:
        """Fills these rows of `masks` in one call, so that the engine's thread gives up the GIL only once.

        Returns the rows that `fill` still has to do, since something went wrong with them. It charges no meter.
        """
        ready = {row: each for row, each in matchers.items() if each._lexer and not each._lexer.is_broken}
        if ready:
            inners = [(each._inner, row) for row, each in ready.items()]
            fill_next_token_bitmask_par(executor, inners, masks.view(np.int32))
        working = {lexer for lexer in {each._lexer for each in ready.values()} if lexer and lexer.check()}
        done = {row for row, each in ready.items() if each._lexer in working and not each._inner.is_error()}
        return [row for row, each in matchers.items() if row not in done or b"\\u" in each._tail]

    def _consume(self, tokens: list[int]) -> int:
        if not tokens:
            return 0
        count, self._outlook = self._call(self._consume_in, tokens)
        self._tokens += tokens[:count]
        return count

    def _consume_in(self, inner: LLMatcher, tokens: list[int]) -> tuple[int, _Outlook | None]:
        """It also asks what may follow, which saves further calls."""
        count = inner.try_consume_tokens(tokens)
        return count, self._outlook_of(inner) if count else self._outlook

    def _look(self) -> _Outlook:
        self._outlook = self._call(self._outlook_of)
        return self._outlook

    def _outlook_of(self, inner: LLMatcher) -> _Outlook:
        if inner.is_stopped():
            return inner.is_accepting(), None, False
        if self._grammar.outline and not inner.compute_ff_bytes():  # A grammar without one may have forcing off.
            return inner.is_accepting(), [], False
        return inner.is_accepting(), inner.compute_ff_tokens(), True

    def _find_place(self) -> Hashable | None:
        """Follows the new tokens through the grammar's outline. If that takes long, it goes on at the next call."""
        outline, texts, started = self._grammar.outline, self._grammar.vocabulary.tokens, self._meter.start()
        assert outline
        place, text = self._place, self._unplaced + b"".join(map(texts.__getitem__, self._tokens[self._seen :]))
        while text and place and perf_counter() < started + SHORT_SECONDS:
            place, text = outline.after(place, text[:PLACED_BYTES]), text[PLACED_BYTES:]
        self._place, self._seen, self._unplaced = place, len(self._tokens), text
        self._meter.stop(started)
        return outline.key(place) if place and not text else None

    def _hides_key(self, token: int) -> bool:
        """Whether the token ends a disguised name where a colon may follow, and so as a key."""
        vocabulary = self._grammar.vocabulary
        text = vocabulary.texts[token]
        for end in self._grammar.keys.disguise_ends(self._tail, text):
            tokens = vocabulary.spell(text[:end] + b":")
            if self.copy()._consume(tokens) == len(tokens):
                return True
        return False

    def _ban_hidden_keys(self, mask: Mask) -> None:
        vocabulary = self._grammar.vocabulary
        if self._grammar.keys.may_hide(self._tail):
            allowed = (token for token in vocabulary.quoted if has_token(mask, token))
            mask &= ~vocabulary.mask_of(filter(self._hides_key, allowed))

    def _call(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Runs an operation on a lexer that works both before and after it, and charges the time."""
        lexer, meter = self._lexer, self._meter
        while True:
            is_new = False
            if lexer is None or lexer.is_broken:
                lexer, is_new = self._move()
            started = meter.start()
            result, works = operation(self._inner, *arguments), lexer.check()
            seconds = meter.stop(started)
            if works or (is_new and lexer.size == LEXER_SIZES[-1]):
                break
        if lexer.is_broken:
            raise GrammarError(f"its grammar is too large: its patterns need over {lexer.size:,} states for this text")
        if self._inner.is_error():
            raise GrammarError(f"its grammar cannot go on: {complaint(self._inner)}")
        if seconds > MAX_SECONDS:
            raise GrammarError(f"its grammar is too costly: one step of its parser took over {MAX_SECONDS} s")
        return result

    def _move(self) -> tuple[Lexer, bool]:
        texts, started = self._grammar.vocabulary.texts, self._meter.start()
        lexer, is_new = self._grammar.lexer_for(sum(map(len, map(texts.__getitem__, self._tokens))))
        self._lexer, self._inner = lexer, lexer.start.deep_copy()
        self._inner.try_consume_tokens(self._tokens)
        self._meter.stop(started)
        return lexer, is_new
