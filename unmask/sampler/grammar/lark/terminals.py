"""Makes a deterministic automaton of each terminal in a Lark grammar.

A set of symbols is the bits of a number. The first 256 symbols are bytes, and each later one stands for text that only
one thing can read: a special token, the inside of `%json`, a terminal that is too large or strange to follow, or what
comes after the first byte of a character. The lexer ends a terminal or goes on with it by that first byte alone.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from zlib import crc32

from unmask.sampler.grammar.gbnf.lexemes import by_symbol
from unmask.sampler.grammar.gbnf.syntax import Choice, Reference, Sequence
from unmask.sampler.grammar.lark.earley import Item, Row, first_item
from unmask.sampler.grammar.lark.graph import explore, may_end
from unmask.sampler.grammar.lark.syntax import MAX_TOKENS, read_choice
from unmask.sampler.grammar.limits import byte_matcher

MAX_STATES = 300

_LEADS = (1 << 256) - (1 << 128)  # the bytes that begin a longer character
_IN_REGEX = re.compile(
    r"(?P<open>\((?:\?P?<\w+>|\?(?P<flags>[\w-]*)[:)])?)|(?P<operator>[|)]|[*+?]|\{[\d\s,]+\})(?:(?<![|)])\?)?"
    r"|(?P<anchor>[$^]|\\[Az])|\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]])*+\]|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\?.",
    re.DOTALL,
)
_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_IMPORTED = {"DIGIT": "[0-9]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+", "NUMBER": _NUMBER}
_IMPORTED |= {"SIGNED_NUMBER": f"[+-]?{_NUMBER}", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"}
_IMPORTED |= {"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "NEWLINE": r"(\r?\n)+"}

_Kernels = tuple[frozenset[Item], ...]  # one for each side of a terminal's `&`


@dataclass(slots=True, eq=False)
class State:
    """A place in a terminal. Each of its moves is a set of symbols, and a place from which the terminal can end."""

    terminal: str
    accepts: bool
    moves: list[tuple[int, "State"]] = field(default_factory=list)


def first_state(terminal: str, definitions: dict[str, list[str]], deadline: float) -> State:
    schema = json.loads(terminal.removeprefix("%json")) if terminal.startswith("%json") else None
    if isinstance(schema, dict) and (opener := {"object": "{", "array": "["}.get(str(schema.get("type")))):
        return State(terminal, False, [(1 << ord(opener), _unknown(terminal))])
    with suppress(NotImplementedError, RecursionError, IndexError):  # The last is from an operator after an anchor.
        return _automaton(terminal, definitions, deadline)
    return _unknown(terminal)


def _unknown(terminal: str) -> State:
    return State(terminal, False, [(_own_symbol(terminal), State(terminal, True))])


def _automaton(terminal: str, definitions: dict[str, list[str]], deadline: float) -> State:
    """Raises `NotImplementedError` for a terminal that it cannot follow."""
    negated, start = _sides(deque(islice(_spelled(definitions.get(terminal, [terminal]), definitions), MAX_TOKENS)))

    @cache
    def step(kernels: _Kernels) -> tuple[State, dict[_Kernels, int]]:
        rows = [Row(kernel, {}, lambda _: False) for kernel in kernels]
        moves = [(symbols, (side, item)) for side, row in enumerate(rows) for symbols, item in _moves(row)]
        after = {
            tuple(frozenset(item for own, item in items if own == side) for side in range(len(rows))): symbols
            for items, symbols in by_symbol(moves).items()
        }
        return State(terminal, all(row.accepts != negation for row, negation in zip(rows, negated, strict=True))), after

    graph = explore(start, lambda kernels: step(kernels)[1], MAX_STATES, deadline)
    useful = may_end(graph, lambda kernels: step(kernels)[0].accepts)
    if None in graph.values() or (len(start) > 1 and not useful):  # Its sides may share characters beyond ASCII.
        raise NotImplementedError
    for state, after in map(step, useful):
        state.moves = [(symbols, step(kernels)[0]) for kernels, symbols in after.items() if kernels in useful]
    return step(start)[0]


def _sides(tokens: deque[str]) -> tuple[list[bool], _Kernels]:
    """Reads the form `A & ~B & C`: whether each side is negated, and its first items."""
    negated, trees = [False], []
    if len(tokens) == MAX_TOKENS:
        raise NotImplementedError
    while True:
        trees.append(read_choice(tokens))
        if not tokens:
            break
        tokens.popleft()
        negated.append(tokens[0] == "~" and bool(tokens.popleft()))
    for negation, tree in zip(negated, trees, strict=True):  # `|` binds more loosely than `&`, and `~` most tightly.
        match tree.items:
            case (Sequence((Choice(),)),):
                pass
            case options if negation or (len(options) > 1 and len(trees) > 1):
                raise NotImplementedError
    return negated, tuple(frozenset([first_item(tree)]) for tree in trees)


def _moves(row: Row) -> Iterator[tuple[int, Item]]:
    for character, items in row.after.items():
        symbols = _first_symbols(character)
        for rest, rule, origin in items:
            yield symbols & ~_LEADS, (rest, rule, origin)
            if symbols & _LEADS:
                yield symbols & _LEADS, ((Reference(f"+{character}"), *rest), rule, origin)


def _spelled(tokens: list[str], definitions: dict[str, list[str]]) -> Iterator[str]:
    """The tokens, with each name, string and regex replaced by a group of single characters."""
    for token in tokens:
        if token in definitions or token in _IMPORTED:
            inner = _spelled(definitions[token], definitions) if token in definitions else _regex(_IMPORTED[token], "")
        elif token.startswith("/"):
            inner = _regex(*token[1:].rsplit("/", 1))
        elif string := re.fullmatch(r'"((?:[^"\\]|\\.)*)"(i?)', token):
            text = json.loads('"' + re.sub(r"\\(x)|\\.", lambda it: r"\u00" if it[1] else it[0], string[1]) + '"')
            inner = (rf"/(?i)\x{{{ord(each):x}}}/" if string[2] else f"'{each}" for each in text)
        else:
            yield token
            continue
        yield "("
        yield from inner
        yield ")"


def _regex(pattern: str, flags: str) -> Iterator[str]:
    settings = [f"(?{flags})" if flags else ""]  # of each open group
    for found in _IN_REGEX.finditer(pattern):
        if found["open"]:
            own = settings[-1] + (f"(?{found['flags']})" if found["flags"] else "")
            if found[0].endswith(")"):
                settings[-1] = own
            else:
                settings.append(own)
                yield "("
        elif found["operator"]:
            del settings[len(settings) - (found[0] == ")") :]
            yield found["operator"]
        elif not found["anchor"]:
            yield f"'{found[0]}" if found[0].isalnum() and not settings[-1] else f"/{settings[-1]}{found[0]}/"
        if "x" in settings[-1]:
            raise NotImplementedError


@lru_cache(4096)
def _first_symbols(character: str) -> int:
    """Of a character after `'`, of a character's rest after `+`, or of a regex or range for one character."""
    if character[0] == "'":
        return 1 << character[1].encode()[0]
    if character[0] == "+":
        return _own_symbol(character)
    if character[0] not in '/"' or (matcher := byte_matcher(f"start: {character}")).is_error():
        raise NotImplementedError
    return int.from_bytes(matcher.compute_bitmask(), "little") >> 1 & (1 << 255) - 1


def _own_symbol(text: str) -> int:
    return 1 << 256 + crc32(text.encode()) % 4096
