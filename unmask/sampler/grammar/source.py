"""Writes each kind of form as one of llguidance's grammars. It runs in a trial's process, under its limits."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from unmask.config.strict_json import unique_keys
from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.calls import Calls, CallsForm, calls_of
from unmask.sampler.grammar.gbnf.lark import gbnf_to_lark
from unmask.sampler.grammar.gbnf.syntax import is_gbnf
from unmask.sampler.grammar.keys import Keys
from unmask.sampler.grammar.lark.ends import refuse_dead_ends
from unmask.sampler.grammar.lark.syntax import pieces
from unmask.sampler.grammar.limits import NO_FORCING
from unmask.sampler.grammar.places import Outline, outline_of
from unmask.sampler.grammar.schema import enforceable
from unmask.sampler.grammar.stacks import Stacks, stacks_of

_START_RULE = re.compile(r"^[ \t]*+[?!]?start\b", re.MULTILINE)
_JSON = json.JSONDecoder(object_pairs_hook=unique_keys)


@dataclass(frozen=True, slots=True)
class Source:
    text: str
    keys: Keys
    outline: Outline | Stacks | Calls | None  # finds an answer's place, so that answers can share masks
    can_force: bool  # False if llguidance may fail when it is asked for forced text


def source_of(params: StructuredOutputsParams, forcing: bool) -> Source:
    """Raises a `ValueError` for what cannot be enforced.

    With `forcing`, a mask allows only the tokenizer's own tokens for text that the grammar leaves no choice about.
    """
    names: set[str] = set()
    grammars = [_grammar(params, names)]
    if has_stop := _has_stop(params):
        grammars[0]["lark_grammar"] += NO_FORCING
    if not forcing:
        grammars = [{"lark_grammar": "start: @form" + NO_FORCING}, grammars[0] | {"name": "form"}]
    outline = (outline_of(_schema(params)) or stacks_of(params) or calls_of(params)) if forcing else None
    return Source(json.dumps({"grammars": grammars}), Keys.of(names), outline, not has_stop)


def check_ends(params: StructuredOutputsParams, special: Mapping[int, str]) -> None:
    """Raises a `ValueError` if a form that compiles has a dead end. Only Lark can still have one."""
    grammar = params.grammar_text
    if grammar and not is_gbnf(grammar) and not isinstance(params, CallsForm):
        refuse_dead_ends(grammar, special)


def _grammar(params: StructuredOutputsParams, names: set[str]) -> dict[str, Any]:
    """Adds the keys that escapes could hide to `names`."""
    compact = params.disable_any_whitespace
    if params.regex is not None:
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")
        regex = regex_to_lark(params.regex, "d") or "(?:)"  # \d is 0 to 9
        return dict(json.loads(LLMatcher.grammar_from_regex(regex))["grammars"][0])
    if params.choice:  # one lexeme, however many there are
        choices = " | ".join(map(json.dumps, params.choice))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    if params.grammar is not None:
        grammar = params.grammar_text
        if is_gbnf(grammar):
            return {"lark_grammar": gbnf_to_lark(grammar)}
        if not _START_RULE.search(grammar):
            raise ValueError("it has no Lark rule `start`, and does not begin with a GBNF rule such as `root ::=`")
        return {"lark_grammar": _with_checked_schemas(grammar, compact, names)}
    return {"json_schema": enforceable(_schema(params), compact, names)}


def _schema(params: StructuredOutputsParams) -> Any:
    """A new copy of the form's schema, or None."""
    if params.json is not None:
        return _JSON.decode(params.json)
    return {"type": "object"} if params.json_object else None


def _has_stop(params: StructuredOutputsParams) -> bool:
    """Whether a rule in Lark has text after `stop=`. llguidance fails if it forces the end of such a rule."""
    if "stop" not in (params.grammar or "") or is_gbnf(params.grammar_text):
        return False
    words = [piece for piece, is_blank in pieces(params.grammar_text) if not is_blank]
    return any(words[n : n + 2] == ["stop", "="] and word != '""' for n, word in enumerate(words[2:]))


def _with_checked_schemas(lark: str, compact: bool, names: set[str]) -> str:
    """Each `%json` schema gets the checks and the spacing of one that is given alone."""
    checked = []
    for piece, _ in pieces(lark):
        if piece.startswith("%json"):
            piece = "%json " + json.dumps(enforceable(_JSON.decode(piece.removeprefix("%json")), compact, names))
        checked.append(piece)
    return "".join(checked)
