"""Writes each kind of form as one of llguidance's grammars."""

import json
import re

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from unmask.config.strict_json import unique_keys
from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.schema import Keys, enforceable

# In Lark, `%json` outside a string, a regex and a comment.
_INLINE_JSON = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?://|#).*|/(?:[^/\\]|\\.)*+/|(%json\s*)')
_JSON = json.JSONDecoder(object_pairs_hook=unique_keys)


def source_of(params: StructuredOutputsParams, keys: Keys) -> str:
    """Adds to `keys`. Raises a `ValueError` for what cannot be enforced."""
    if params.regex is not None:
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")
        return LLMatcher.grammar_from_regex(regex_to_lark(params.regex, "d") or "(?:)")  # \d is 0 to 9
    if params.choice:  # one lexeme, however many there are
        lark = "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice)
    elif params.grammar is not None:
        lark = _with_checked_schemas(_as_lark(params.grammar), params.disable_any_whitespace, keys)
    else:
        schema = {"type": "object"} if params.json_object else _JSON.decode(params.json)
        return json.dumps({"grammars": [{"json_schema": enforceable(schema, params.disable_any_whitespace, keys)}]})
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises plain Exception
        raise ValueError(f"it has no Lark rule `start`, and is not GBNF with a rule `root`: {error}") from error


def _with_checked_schemas(lark: str, compact: bool, keys: Keys) -> str:
    """Each `%json` schema gets the checks and the spacing of one that is given alone."""
    pieces: list[str] = []
    copied = position = 0
    while match := _INLINE_JSON.search(lark, position):
        position = match.end()
        if match[1]:
            schema, end = _JSON.raw_decode(lark, position)
            pieces += lark[copied:position], json.dumps(enforceable(schema, compact, keys))
            copied = position = end
    return "".join(pieces) + lark[copied:]
