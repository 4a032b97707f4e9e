"""Reads Lark into the trees that GBNF has. llguidance has compiled the grammar by then, so its syntax is right."""

import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from unmask.sampler.grammar.gbnf.syntax import OPERATORS, Choice, Node, Reference, Repeat, Rules, Sequence

IGNORED = "%ignore"  # the name of the terminal that may stand between any others
GENERATED = "// unmask wrote this grammar, and it has no dead end.\n"  # so no request waits for that check
MAX_TOKENS = 5000  # in a grammar that is read

# An unclosed string or regex is a token too, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_BLANK = r"[ \t\r]++|(?://|#).*|->[ \t]*+[\w-]*+"  # with comments and aliases
_COUNTS = r"\{[\d\s,]++\}|~\s*+\d++(?:\s*+\.\.\s*+\d++)?"
_TOKEN = re.compile(
    rf"(?P<blank>{_BLANK})|(?P<json>%(?:json|regex|llguidance)\s*+)|{_STRING}(?:i|\s*+\.\.\s*+{_STRING})?"
    rf"|/(?:[^/\\]|\\.)*+/?[imslux]*+|<[^<>\s]++>|{_COUNTS}|::|[%@]?\w(?:\w|-(?!>))*+|(?s:.)"
)
_IS_COUNTS = re.compile(_COUNTS).fullmatch
_CLOSERS = {"(": ")", "[": "]"}


@dataclass(slots=True)
class Lark:
    """In a rule, a `Reference` to anything but a rule is a terminal: its name, or a string or regex as written."""

    rules: Rules = field(default_factory=dict)
    terminals: dict[str, list[str]] = field(default_factory=dict)  # the tokens of those that have a name
    lazy: set[str] = field(default_factory=set)  # the terminals that end at their first match


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Each token, and whether it is blank. A keyword such as `%json` is one token with its JSON."""
    start = 0
    while found := _TOKEN.match(text, start):
        end = json.JSONDecoder().raw_decode(text, found.end())[1] if found["json"] else found.end()
        yield text[start:end], bool(found["blank"])
        start = end


def read_lark(text: str) -> Lark | None:
    """None if it is too long, or has parameters, nested grammars or a `~` in a rule."""
    lark, statements = Lark(), _statements(text)
    if sum(map(len, statements)) > MAX_TOKENS:
        return None
    for statement in statements:
        if not {"::", "%lark"}.isdisjoint(statement):
            return None
        if statement[0] == IGNORED:
            earlier = lark.terminals.get(IGNORED)
            lark.terminals[IGNORED] = [*earlier, "|", *statement[1:]] if earlier else statement[1:]
        elif not statement[0].startswith("%"):
            colon = statement.index(":")
            name, *options = (token for token in statement[:colon] if token not in "?![],=")
            body = statement[colon + 1 :]
            if not {"stop", "max_tokens", "temperature"}.isdisjoint(options):
                continue  # Without a definition, it is a terminal of which nothing is known.
            if "suffix" in options:
                body = ["(", *body, ")", options[options.index("suffix") + 1]]
            if "lazy" in options or "suffix" in options:
                lark.lazy.add(name)
            if name in lark.lazy or name.isupper():
                lark.terminals[name] = body
            elif "~" in body:
                return None
            else:
                lark.rules[name] = read_choice(deque(body))
    return lark


def read_choice(tokens: deque[str | Node]) -> Choice:
    """Takes tokens up to a closing bracket or an `&`. Any other text that is no operator becomes a `Reference`."""
    options: list[list[Node]] = [[]]
    while tokens and tokens[0] not in (")", "]", "&"):
        token, items = tokens.popleft(), options[-1]
        if not isinstance(token, str):
            items.append(token)
        elif token == "|":
            options.append([])
        elif token in _CLOSERS:
            group = read_choice(tokens)
            if not tokens or tokens.popleft() != _CLOSERS[token]:
                raise ValueError("an & within brackets")
            items.append(group if token == "(" else Repeat(group, 0, 1))
        elif items and (token in OPERATORS or _IS_COUNTS(token)):
            items.append(Repeat(items.pop(), *_counts(token)))
        elif token[0] in "~{*+?":
            raise ValueError(f"{token} is not read here")
        else:
            items.append(Reference(token))
    return Choice(tuple(Sequence(tuple(items)) for items in options))


def _counts(token: str) -> tuple[int, int | None]:
    if token in OPERATORS:
        return OPERATORS[token]
    counts = [count.strip("{}~ \t") for count in re.split(r",|\.\.", token)]
    return int(counts[0] or 0), int(counts[-1]) if counts[-1] else None


def _statements(text: str) -> list[list[str]]:
    """The tokens of each line, with those of the next lines that begin with `|`."""
    statements: list[list[str]] = []
    previous = "\n"
    for token in (token for token, is_blank in pieces(text) if not is_blank):
        if token != "\n":
            if previous == "\n" and token != "|":
                statements.append([])
            statements[-1].append(token)
        previous = token
    return statements
