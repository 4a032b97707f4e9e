"""Compiles each grammar once, on the thread that prepares the request, or refuses it."""

import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unmask.config.structured import StructuredOutputsParams, refusal
from unmask.errors import ParameterError
from unmask.sampler.grammar.matcher import STATE_BYTES, Grammar
from unmask.sampler.grammar.trial import try_grammar
from unmask.sampler.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from unmask.models.tokenizer import Tokenizer

CACHE_BYTES = 2**29
ENTRY_BYTES = 2**20  # for the text of a form, and of the grammar that it becomes
SMALL_SECONDS = 0.01  # A grammar that compiles in less can be compiled again on the engine's thread unnoticed.


@dataclass(slots=True, eq=False)
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: Grammar | str | None = None  # a string says why it is refused
    compiled_bytes: int = 0

    @property
    def bytes(self) -> int:
        """The memory that it may take, once its lexer is full and it has a spare."""
        states = self.result.lexer.size if isinstance(self.result, Grammar) else 0
        return ENTRY_BYTES + 2 * self.compiled_bytes + states * STATE_BYTES


class GrammarCompiler:
    """Any thread may call it. A thread waits only for the grammar that it asked for, and holds the GIL little."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int, reserved: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._reserved = reserved
        self._indexing = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        self._cache: OrderedDict[tuple[StructuredOutputsParams, bool], _Entry] = OrderedDict()  # oldest use first

    def vocabulary(self) -> Vocabulary:
        """The first call holds the GIL while it indexes every token."""
        if self._tokenizer is None:
            raise ParameterError("structured_outputs", "structured_outputs needs a tokenizer, and this model has none")
        with self._indexing:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._vocab_size, self._reserved)
            return self._vocabulary

    def compile(self, params: StructuredOutputsParams, forcing: bool = True) -> Grammar:
        """Without `forcing`, masks allow any tokens that spell forced text, and not just the tokenizer's own."""
        vocabulary = self.vocabulary()
        forcing &= bool(vocabulary.spell(b" "))  # In WordPiece, forced text could end in a space that no token spells.
        with self._lock:
            entry = self._cache.setdefault((params, forcing), _Entry())
            self._cache.move_to_end((params, forcing))
        with entry.lock:
            if entry.result is None:
                entry.result, entry.compiled_bytes = self._compile(params, forcing, vocabulary)
                self._evict()
        if isinstance(entry.result, str):
            raise refusal(params.kind, f"is refused: {entry.result}")
        return entry.result

    def cached_bytes(self) -> int:
        return sum(entry.bytes for entry in self._cache.values())

    def _compile(
        self, params: StructuredOutputsParams, forcing: bool, vocabulary: Vocabulary
    ) -> tuple[Grammar | str, int]:
        """The grammar and its bytes, or why it is refused."""
        verdict = try_grammar(params, forcing, len(vocabulary.texts), tuple(vocabulary.special.items()))
        if isinstance(verdict.result, str):
            return verdict.explain(verdict.result), 0
        padded = params.kind in ("json", "json_object") and not params.disable_any_whitespace
        grammar = Grammar(vocabulary, verdict.result, padded, verdict.seconds < SMALL_SECONDS, self._evict)
        return (verdict.explain(grammar.lexer.problem[:500]), 0) if grammar.lexer.problem else (grammar, verdict.bytes)

    def _evict(self) -> None:
        """Drops the least recently used grammars until the rest fit. Their answers keep them until they end."""
        with self._lock:
            excess = self.cached_bytes() - CACHE_BYTES
            while excess > 0 and len(self._cache) > 1:
                excess -= self._cache.popitem(last=False)[1].bytes
