"""Reads Lark into the trees that GBNF has. llguidance has compiled the grammar by then, so its syntax is right."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from unmask.sampler.grammar.gbnf.syntax import (
    OPERATORS,
    Choice,
    Complement,
    Intersection,
    Node,
    Reference,
    Repeat,
    Rules,
    Sequence,
    references,
)
from unmask.sampler.grammar.graph import TooCostlyError, reachable
from unmask.sampler.grammar.lark.parameters import MAYBE, NEVER, Template, fill, read_template

ROOT = "%root"  # the rule that names `start`, which may be a terminal
IGNORED = "%ignore"  # the name of the terminal that may stand between any others
MAX_VALUES = 1024  # that are followed, of all rules' parameters together
MAX_STRINGS = 500  # A rule that only lists more is read as one terminal, which the lexer treats alike.

# An unclosed string or regex is a token too, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_BLANK = r"[ \t\r]++|(?://|#).*|->"
_COUNTS = r"\{[\d\s,]++\}|~\s*+\d++(?:\s*+\.\.\s*+\d++)?"
_TOKEN = re.compile(
    rf"(?P<blank>{_BLANK})|(?P<json>%(?:json|regex|llguidance)\s*+)|{_STRING}(?:i|\s*+\.\.\s*+{_STRING})?"
    rf"|/(?:[^/\\]|\\.)*+/?[imslux]*+|<[^<>\s]++>|{_COUNTS}|::|[%@]?\w(?:\w|-(?!>))*+|(?s:.)"
)
_IS_COUNTS = re.compile(_COUNTS).fullmatch
_DIRECTIVES = ("%import", IGNORED, "%llguidance")  # They need not begin a line.
_DEPTHS = {"(": 1, "[": 1, ")": -1, "]": -1}


@dataclass(slots=True)
class Lark:
    """In a rule, a `Reference` to anything but a rule is a terminal: its name, or a string or regex as written."""

    rules: Rules = field(default_factory=dict)
    general_rules: Rules = field(default_factory=dict)  # the same for any values of their parameters, if there is `%if`
    terminals: dict[str, list[str]] = field(default_factory=dict)  # the tokens of those that have a name
    imports: dict[str, str] = field(default_factory=dict)  # each one's name in llguidance's `common`
    lazy: set[str] = field(default_factory=set)  # the terminals that end at their first match
    stops: dict[str, str] = field(default_factory=dict)  # the terminal after `stop=`, by its rule
    max_tokens: dict[str, int] = field(default_factory=dict)
    options: dict[str, object] = field(default_factory=dict)  # from `%llguidance`


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Each token, and whether it is blank. A keyword such as `%json` is one token with its JSON."""
    start = 0
    while found := _TOKEN.match(text, start):
        end = json.JSONDecoder().raw_decode(text, found.end())[1] if found["json"] else found.end()
        yield text[start:end], bool(found["blank"])
        start = end


def read_lark(text: str) -> Lark:
    """Raises a `ValueError` for what cannot be checked for dead ends."""
    lark, templates = Lark(), {ROOT: read_template(["start"])}
    for head, *rest in _statements(text):
        if "%lark" in rest:
            raise ValueError("%lark is not supported: write its rules in the grammar itself")
        if head == IGNORED:
            earlier = lark.terminals.get(IGNORED)
            lark.terminals[IGNORED] = [*earlier, "|", *rest] if earlier else rest
        elif head == "%import":
            names = [token for token in rest if token.isupper()]
            lark.imports |= {name: name for name in names} if "(" in rest else {names[-1]: names[0]}
        elif head.startswith("%llguidance"):
            lark.options |= json.loads(head.removeprefix("%llguidance"))
        else:
            colon = rest.index(":")
            name, *options = (token for token in [head, *rest[:colon]] if token not in "?![],=")
            if body := _define_terminal(lark, name, options, rest[colon + 1 :] or ['""']):
                templates[name] = read_template(_with_named_complements(lark, body))
    if lark.options.get("allow_invalid_utf8"):
        raise ValueError("allow_invalid_utf8 is not supported, since an answer is text")
    if "%if" in text:
        lark.general_rules = _used_rules(templates, knows_values=False)
    try:
        lark.rules = _used_rules(templates, knows_values=True)
    except TooCostlyError:
        lark.rules = lark.general_rules or _used_rules(templates, knows_values=False)
    return lark


def _used_rules(templates: dict[str, Template], knows_values: bool) -> Rules:
    """A rule with a parameter comes once for each of its values, or else for any value, as `fill` names it."""
    rules: Rules = {}

    def read(name: str) -> list[str]:
        own, _, value = name.partition("::")
        rules[name] = read_choice(deque(fill(templates[own], int(value or 0) if knows_values else None)))
        return [used for used in references(rules[name]) if used.partition("::")[0] in templates]

    reachable([ROOT], read, len(templates) + MAX_VALUES if knows_values else inf)
    return rules


def _define_terminal(lark: Lark, name: str, options: list[str], body: list[str]) -> list[str] | None:
    """Returns the body if it is a rule's after all. Most options make a terminal of a rule."""
    settings = dict(zip(options, [*options[1:], ""], strict=False))  # each word, with the one after it
    ending = settings.get("stop") or settings.get("suffix")
    if settings.get("max_tokens") == "0":
        return ['""']
    is_schema = body[0].startswith("%json")
    if is_schema and "max_tokens" in settings:
        raise ValueError(f"max_tokens would cut the JSON of the rule {name} short. Bound it by maxLength and maxItems")
    has_options = ending or settings.keys() & {"lazy", "max_tokens", "temperature"}
    is_long_list = len(body) > 2 * MAX_STRINGS and {*body[1::2]} == {"|"} and {each[0] for each in body[::2]} == {'"'}
    if is_schema or not (name.isupper() or has_options or is_long_list):
        return body
    lark.terminals[name] = ["(", *body, ")", ending] if ending else body
    if "lazy" in settings or ending not in (None, '""'):
        lark.lazy.add(name)
    if ending and "stop" in settings:
        lark.stops[name] = ending
    if "max_tokens" in settings:
        lark.max_tokens[name] = int(settings["max_tokens"])
    return None


def _with_named_complements(lark: Lark, body: list[str]) -> list[str]:
    """In a rule, `~` and what follows it are one terminal."""
    while "~" in body:
        start = body.index("~")
        end, depth = start + 2, _DEPTHS.get(body[start + 1], 0)
        while depth:
            end, depth = end + 1, depth + _DEPTHS.get(body[end], 0)
        lark.terminals[name := "not " + " ".join(body[start + 1 : end])] = body[start:end]
        body = [*body[:start], name, *body[end:]]
    return body


def read_choice(tokens: deque[str | Node]) -> Choice:
    """Takes tokens up to a closing bracket, and that too. Any text that is no operator becomes a `Reference`."""
    options: list[Node] = []
    sides: list[Node] = []
    while True:
        items: list[Node] = []
        while tokens and tokens[0] not in ("|", "&", ")", "]", NEVER, MAYBE):
            items.append(_read_item(tokens))
        condition = tokens.popleft() if tokens and tokens[0] in (NEVER, MAYBE) else None
        sides.append(Sequence((Reference(MAYBE), *items) if condition == MAYBE else tuple(items)))
        if (separator := tokens.popleft() if tokens else ")") == "&":
            continue
        if condition != NEVER:
            options.append(Intersection(tuple(sides)) if len(sides) > 1 else sides[0])
        if separator != "|":
            return Choice(tuple(options))
        sides = []


def _read_item(tokens: deque[str | Node]) -> Node:
    item = _read_atom(tokens)
    while tokens and isinstance(token := tokens[0], str) and (token in OPERATORS or _IS_COUNTS(token)):
        item = Repeat(item, *_counts(token))
        tokens.popleft()
    return item


def _read_atom(tokens: deque[str | Node]) -> Node:
    match tokens.popleft():
        case "(":
            return read_choice(tokens)
        case "[":
            return Repeat(read_choice(tokens), 0, 1)
        case "~":
            return Complement(_read_atom(tokens))
        case '""':
            return Sequence(())
        case str(name):
            return Reference(name)
        case node:
            return node


def _counts(token: str) -> tuple[int, int | None]:
    if token in OPERATORS:
        return OPERATORS[token]
    counts = [count.strip("{}~ \t") for count in re.split(r",|\.\.", token)]
    return int(counts[0] or 0), int(counts[-1]) if counts[-1] else None


def _statements(text: str) -> list[list[str]]:
    """The tokens of each line, with those of the next lines that begin with `|`. Rules' aliases are left out."""
    statements: list[list[str]] = []
    previous, is_alias = "\n", False
    for token, is_blank in pieces(text):
        if is_blank:
            is_alias |= token == "->" and statements[-1][0] != "%import"
        elif is_alias:
            is_alias = False
        else:
            if (previous == "\n" and token not in "|\n") or token.startswith(_DIRECTIVES):
                statements.append([])
            if (previous := token) != "\n":
                statements[-1].append(token)
    return statements
