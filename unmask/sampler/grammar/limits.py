"""Makes llguidance's matchers under our limits, and words its complaints."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The states that a lexer may build. A grammar starts with the smallest size, and gets the next if it outgrows that.
LEXER_SIZES = (2**12, 2**14, 2**16)

NO_FORCING = '\n%llguidance {"no_forcing": true}'  # after Lark's rules: a mask then allows any tokens for forced text

# llguidance's complaints that name no keyword, or advise what cannot be done here.
_PLAINER = {
    "): lexer error": "its Lark has a syntax error at line(column) {}",  # not the lexer that reads an answer
    "Default retriever": "$ref and $schema may only name what is in the schema or a standard draft; nothing is fetched",
    "Pointer '": "$ref leads nowhere: {}",
    "oneOf constraints": "oneOf cannot be enforced where its branches may overlap; use anyOf",
    "Unimplemented keys": "these keywords cannot be enforced: {}",
    "nested parentheses": "a pattern has groups nested over 250 deep",
    "regex parse error": "the pattern is not supported: {}",
    "Regex is empty": "it is unsatisfiable: no string fits the pattern, format and lengths",
    "Unable to determine": "a pattern has too many states to tell whether any string fits it and its lengths",
    "fuel": "its patterns have too many states to compile",
    "too big": "it is too large",
    "symbols.len()": "it is too large",
    "schema too large": "it is too large: its subschemas combine in too many ways",
    "recursion limit exceeded": "its JSON is nested over 120 levels deep; move inner schemas to $defs and use $ref",
    "stack level": "allOf and $ref are nested too deeply",
    "incompatible types": "it is unsatisfiable: no type fits all of type, enum, const and allOf",
    "multiple of": "multipleOf: {}",
    "NoExtension": "it is unsatisfiable: no token can go on from here",
    "lexer error": "a pattern has too many states; lower its counts in braces, or minLength and maxLength",
    "Too many items": "it has too many ways to go on from one place, or a rule that never ends",
    "Current row has": "it has too many ways to go on from one place",
}


def new_matcher(tokenizer: LLTokenizer, source: str, lexer_states: int = LEXER_SIZES[-1]) -> LLMatcher:
    """Compiles a grammar, without the GIL. The matcher's copies share one lexer, which they build as they go."""
    limits = LLParserLimits(
        max_lexer_states=lexer_states,
        step_lexer_fuel=1_000_000,
        max_items_in_row=20_000,  # An object takes four for each optional property.
        # GBNF can take some items for each character of each token. An item costs more in a longer grammar.
        step_max_items=min(max(10**10 // len(source), 500_000), 10_000_000),
        verbose_errors=False,
    )
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)


def rehearse(start: LLMatcher) -> LLMatcher:
    """A copy that has read the text which every answer begins with, and made a mask. It may have met an error.

    llguidance applies its limit on a lexer's states only from the first mask on.
    """
    matcher = start.deep_copy()
    matcher.compute_bitmask()  # This finds the forced text without the GIL.
    matcher.consume_tokens(matcher.compute_ff_tokens())
    matcher.compute_bitmask()
    return matcher


def complaint(matcher: LLMatcher) -> str:
    """Why the matcher has failed, or what it warns of. It is empty if all is well."""
    problem = " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())
    problem = problem or "; ".join(matcher.get_grammar_warnings())
    wording = next((plain for sign, plain in _PLAINER.items() if sign in problem), "{}")
    return wording.format(problem.replace("Unimplemented keys: ", ""))


class Bytes:
    """A stand-in for a model's tokenizer, with its special tokens in their places and then one token for each byte."""

    is_tokenizer_wrapper = True
    bos_token_id = eos_token_id = None

    def __init__(self, size: int, special: dict[int, str], more: Iterable[bytes] = ()) -> None:
        """`more` are further tokens, which text is never split into."""
        self.tokens = [special.get(token, "").encode() for token in range(size)] + [bytes([i]) for i in range(256)]
        self.tokens += more
        self.special, self.special_token_ids = special, list(special)
        self._size = size
        self.compiled = LLTokenizer(self, slices=[])  # type: ignore[arg-type]

    def __call__(self, text: str | bytes) -> list[int]:
        return [self._size + byte for byte in (text.encode() if isinstance(text, str) else text)]


def byte_matcher(source: str) -> LLMatcher:
    """A matcher to ask questions of. Its token 0 is special, and each byte follows."""
    return new_matcher(_plain_bytes().compiled, source)


def schema_matcher(schema: dict[str, Any]) -> LLMatcher:
    return byte_matcher(json.dumps({"grammars": [{"json_schema": schema}]}))


def may_begin(matcher: LLMatcher, text: str) -> bool:
    """Whether a `byte_matcher` takes all of this text."""
    tokens = _plain_bytes()(text)
    return matcher.validate_tokens(tokens) == len(tokens)


@cache
def _plain_bytes() -> Bytes:
    return Bytes(1, {0: "</s>"})
