"""Makes a deterministic automaton of each terminal in a Lark grammar.

A set of symbols is the bits of a number. The first 256 symbols are bytes, and each later one stands for text that only
one thing can read: a special token, the inside of `%json`, a terminal that is too large or strange to follow, or what
comes after the first byte of a character. The lexer ends a terminal or goes on with it by that first byte alone.
"""

import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from zlib import crc32

from unmask.sampler.grammar.gbnf.syntax import Character, Choice, Node, Sequence
from unmask.sampler.grammar.graph import Budget, TooCostlyError, by_symbol, leading_to, reachable
from unmask.sampler.grammar.lark.regexes import first_bytes, read_regex
from unmask.sampler.grammar.lark.syntax import read_choice
from unmask.sampler.grammar.stacks import Stack, next_characters

MAX_STATES = 300

_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
_IMPORTED = {"DIGIT": "[0-9]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+", "NUMBER": _NUMBER}
_IMPORTED |= {"SIGNED_NUMBER": f"[+-]?{_NUMBER}", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+"}
_IMPORTED |= {"CNAME": "[A-Za-z_][A-Za-z0-9_]*", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "NEWLINE": r"(\r?\n)+"}

_Stacks = frozenset[tuple[int, Stack]]  # each with the number of its side of the terminal's `&`


@dataclass(slots=True, eq=False)
class State:
    """A place in a terminal. Each of its moves is a set of symbols, and a place from which the terminal can end."""

    terminal: str
    accepts: bool
    moves: list[tuple[int, "State"]] = field(default_factory=list)
    is_unknown: bool = False  # the terminal may match any text


def first_state(terminal: str, definitions: dict[str, list[str]], budget: Budget) -> State:
    with suppress(ValueError, RecursionError, TooCostlyError):
        return _automaton(terminal, definitions, budget)
    opaque = State(terminal, False, [(1 << _own_symbol(terminal), State(terminal, True))])
    schema = json.loads(terminal.removeprefix("%json")) if terminal.startswith("%json") else None
    if isinstance(schema, dict) and (opener := {"object": "{", "array": "["}.get(str(schema.get("type")))):
        return State(terminal, False, [(1 << ord(opener), opaque)])
    opaque.is_unknown = not terminal.startswith("<")  # A special token is no text.
    return opaque


def _automaton(terminal: str, definitions: dict[str, list[str]], budget: Budget) -> State:
    """Raises a `ValueError` for a terminal that it cannot follow."""
    sides, room = _sides(_tokens(terminal, definitions, budget)), Budget(MAX_STATES)

    @cache
    def step(stacks: _Stacks) -> tuple[State, dict[_Stacks, int]]:
        room.spend(1)
        state, moves = State(terminal, accepts=True), []
        for side, (_, is_negated) in enumerate(sides):
            characters, may_end = next_characters((stack for own, stack in stacks if own == side), {}, budget)
            state.accepts &= may_end != is_negated
            moves += [(_symbols(character), (side, after)) for character, after in characters]
        return state, by_symbol(moves, budget)

    start: _Stacks = frozenset((side, ((tree, 0),)) for side, (tree, _) in enumerate(sides))
    graph = {stacks: step(stacks)[1] for stacks in reachable([start], lambda stacks: step(stacks)[1])}
    useful = leading_to((stacks for stacks in graph if step(stacks)[0].accepts), graph)
    if len(sides) > 1 and not useful:
        raise ValueError("its sides may share characters beyond ASCII")
    for state, after in map(step, useful):
        state.moves = [(symbols, step(stacks)[0]) for stacks, symbols in after.items() if stacks in useful]
    return step(start)[0]


def _sides(tokens: deque[str | Node]) -> list[tuple[Choice, bool]]:
    """Reads the form `A & ~B & C`: each side, and whether it is negated."""
    sides = [(read_choice(tokens), False)]
    while tokens:
        tokens.popleft()
        is_negated = tokens[0] == "~" and bool(tokens.popleft())
        sides.append((read_choice(tokens), is_negated))
    for tree, is_negated in sides if len(sides) > 1 else ():
        match tree.items:  # `|` binds more loosely than `&`, and `~` more tightly than a sequence.
            case (Sequence(items),) if len(items) == 1 or not is_negated:
                pass
            case _:
                raise ValueError("it is not of this form")
    return sides


def _tokens(terminal: str, definitions: dict[str, list[str]], budget: Budget) -> deque[str | Node]:
    """The terminal's operators, and the tree of each name, string and regex between them."""

    def tree(token: str) -> Node:
        budget.spend(len(token))
        if token in definitions:
            if len(sides := _sides(_tokens(token, definitions, budget))) > 1:
                raise ValueError("an & within a name")
            return sides[0][0]
        if token in _IMPORTED:
            return read_regex(_IMPORTED[token], "", _character)
        if token.startswith("/"):
            pattern, flags = token[1:].rsplit("/", 1)
            return read_regex(pattern, flags, _character)
        if string := re.fullmatch(r'"((?:[^"\\]|\\.)*)"(i?)', token):
            text = json.loads('"' + re.sub(r"\\(x)|\\.", lambda it: r"\u00" if it[1] else it[0], string[1]) + '"')
            escaped = re.sub(r"(?=\W)[\0-\x7f]", lambda mark: rf"\x{ord(mark[0]):02x}", text)
            return read_regex(escaped, string[2], _character)
        if token.startswith('"'):  # a range
            return _character(token)
        raise ValueError("it is a special token, a schema or a rule with options")

    tokens = definitions.get(terminal, [terminal])
    return deque(token if token[0] in "()[]|&~*+?{" else tree(token) for token in tokens)


def _character(written: str) -> Node:
    """The tree of a regex or range for one character, over symbols."""
    in_ascii, leads = first_bytes(written)
    if not leads:
        return Character(in_ascii)
    rest = _own_symbol(written)
    return Choice((Character(in_ascii), Sequence((Character(leads), Character(((rest, rest),))))))


def _symbols(character: Character) -> int:
    return sum((2 << last) - (1 << first) for first, last in character.ranges)


def _own_symbol(text: str) -> int:
    return 256 + crc32(text.encode()) % 4096
