"""Compiles each grammar once, on the thread that prepares the request, or refuses it."""

import json
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from llguidance import LLMatcher, LLParserLimits

from unmask.config.structured import StructuredOutputsParams, refusal
from unmask.errors import ParameterError
from unmask.sampler.grammar.schema import Keys
from unmask.sampler.grammar.source import source_of
from unmask.sampler.grammar.trial import CPU_SECONDS, survives
from unmask.sampler.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from unmask.models.tokenizer import Tokenizer

CACHED_GRAMMARS = 128
HARMLESS_CHARACTERS = 2048  # a grammar so short cannot be deep or slow enough to need a trial
LIMITS = LLParserLimits(verbose_errors=False)  # llguidance's own bounds on the work of a compilation and of a mask

# llguidance's complaints that name no keyword, or advise what cannot be done here.
_PLAINER = {
    "Default retriever": "$ref and $schema may only name what is in the schema or a standard draft; nothing is fetched",
    "Pointer '": "$ref leads nowhere: {}",
    "oneOf constraints": "oneOf cannot be enforced where its branches may overlap; use anyOf",
    "Unimplemented keys": "these keywords cannot be enforced: {}",
    "regex parse error": "the pattern is not supported: {}",
    "Regex is empty": "it is unsatisfiable: no string fits the pattern, format and lengths",
    "incompatible types": "it is unsatisfiable: no type fits all of type, enum, const and allOf",
    "multiple of": "multipleOf: {}",
    "NoExtension": "it is unsatisfiable: no answer can begin",
}


class GrammarError(RuntimeError):
    """An answer cannot be brought to a valid end."""


@dataclass(slots=True, eq=False)
class Grammar:
    start: LLMatcher  # it never reads. Its copies share one lexer, which they build as they go
    vocabulary: Vocabulary
    keys: Keys
    padded: bool  # white space may stand before and after it, as around JSON
    spent: bool = False  # a parser has met a limit, which may have left the lexer unusable


@dataclass(slots=True, eq=False)
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: Grammar | str | None = None  # a string says why it is refused


class GrammarCompiler:
    """Any thread may call it. A thread waits only for the grammar that it asked for, and llguidance frees the GIL."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int, reserved: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._reserved = reserved
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._entry = lru_cache(CACHED_GRAMMARS)(lambda params: _Entry())

    def vocabulary(self) -> Vocabulary:
        """The first call holds the GIL while it indexes every token."""
        if self._tokenizer is None:
            raise ParameterError("structured_outputs", "structured_outputs needs a tokenizer, and this model has none")
        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._vocab_size, self._reserved)
            return self._vocabulary

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        vocabulary = self.vocabulary()
        with self._lock:
            entry = self._entry(params)
        with entry.lock:
            if entry.result is None or (isinstance(entry.result, Grammar) and entry.result.spent):
                try:
                    entry.result = _compile(params, vocabulary)
                except (ValueError, RecursionError) as error:
                    entry.result = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:500]
            if isinstance(entry.result, str):
                raise refusal(params.kind, f"is refused: {entry.result}")
            return entry.result


def complaint(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())


def _compile(params: StructuredOutputsParams, vocabulary: Vocabulary) -> Grammar:
    keys = Keys()
    source = source_of(params, keys)
    if not vocabulary.spell(b" "):  # as in WordPiece: forced text could end in a space, which no token spells
        top = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @form'}
        source = json.dumps({"grammars": [top, json.loads(source)["grammars"][0] | {"name": "form"}]})
    if len(source) > HARMLESS_CHARACTERS and not survives(source, len(vocabulary.texts), vocabulary.special):
        raise ValueError(f"it is too large: it is nested too deeply, or takes over {CPU_SECONDS} s to compile")
    start = LLMatcher(vocabulary.compiled, source, log_level=0, limits=LIMITS)
    first = start.deep_copy()
    first.compute_bitmask()
    if problem := complaint(first) or "; ".join(start.get_grammar_warnings()):
        wording = next((plain for sign, plain in _PLAINER.items() if sign in problem), "{}")
        raise ValueError(wording.format(problem.replace("Unimplemented keys: ", "")))
    return Grammar(
        start, vocabulary, keys, params.kind in ("json", "json_object") and not params.disable_any_whitespace
    )
