"""Follows text through a grammar's trees, so that answers at the same place in GBNF or a regex can share a mask.

llguidance does not say which state it is in, so the text is also followed here. A *stack* is one way to have read it:
the parts of the grammar that are still open, innermost last. Texts with the same stacks have the same continuations.
"""

import re
from bisect import bisect
from codecs import utf_8_decode
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache

from llguidance import regex_to_lark

from unmask.config.structured import StructuredOutputsParams
from unmask.sampler.grammar.gbnf.syntax import (
    Character,
    Choice,
    Node,
    Reference,
    Repeat,
    Rules,
    Sequence,
    read_rules,
    walk,
)
from unmask.sampler.grammar.graph import Budget, TooCostlyError, reachable
from unmask.sampler.grammar.lark.regexes import LITERAL, character_of, read_regex

# Past these limits an answer has no place, and makes its own masks.
MAX_GBNF, MAX_REGEX = 2**14, 2**11  # characters
MAX_OPEN = 64  # parts in all of a place's stacks
MAX_CLASSES = 100  # that differ in a regex. Each takes up to 8 ms of the time to compile.
MAX_WORK = 2048  # stacks and ranges that are tried for one character

MAX_MOVES = 2**13  # that are remembered, over all grammars. One takes at most 7 kB.

_VERBOSE = re.compile(r"\(\?\w*x")  # This flag allows blanks within escapes and counts, which are not read.

Stack = tuple[tuple[Node, int], ...]  # each open part, and how many of its items are read
# Stacks with a number in place of each part, as (part, count, part, count, ...). So a cache keeps no grammar alive.
Numbered = frozenset[tuple[int, ...]]
Place = tuple[Numbered, bytes]  # with the bytes of an unfinished character

_moves: dict[tuple[object, Numbered, int], Numbered] = {}  # by grammar, stacks and kind of character


def expand(stack: Stack, rules: Rules) -> list[Stack]:
    """The ways in which the innermost part can end, or open its next item. A character has none, since it is read.

    A last item takes its part's place on the stack, so right recursion does not make that deeper.
    """
    outer, (part, done) = stack[:-1], stack[-1]
    match part:
        case Reference(name):
            return [(*outer, (rules[name], 0))]
        case Choice(items):
            return [(*outer, (item, 0)) for item in items]
        case Sequence(items) if done + 1 < len(items):
            return [(*outer, (part, done + 1), (items[done], 0))]
        case Sequence(items):
            return [(*outer, (items[-1], 0)) if items else outer]
        case Repeat(item, least, most):
            count = done + 1 if most else min(done + 1, least)  # Without a limit, more makes no difference.
            more = (*outer, (item, 0)) if count == most else (*outer, (part, count), (item, 0))
            return [outer] if most == 0 else [more, outer] if done >= least else [more]
    return []


def _next_characters(stacks: Iterable[Stack], rules: Rules) -> list[tuple[Character, Stack]]:
    """Each character that may come next, with the stack after it. Raises a `TooCostlyError` past MAX_WORK."""
    found, budget = [], Budget(MAX_WORK)

    def ways(stack: Stack) -> list[Stack]:
        opened = expand(stack, rules) if stack else []
        budget.spend(len(opened) * (1 + len(stack) // 8))
        if stack and isinstance(part := stack[-1][0], Character):
            budget.spend(1 + len(part.ranges) // 8)
            found.append((part, stack[:-1]))
        return opened

    reachable(stacks, ways)
    return found


class Stacks:
    """The outline of a grammar: it says where each text leads."""

    def __init__(self, rules: Rules) -> None:
        # Inner parts come first, so that pickling a deep tree needs no deep recursion.
        self._parts = [part for rule in rules.values() for part in walk(rule)][::-1]
        self._id, self._rules = object(), rules
        self._numbers = {part: number for number, part in enumerate(self._parts)}
        # The grammar cannot tell apart the characters between two of these, which are therefore of one kind.
        ranges = {each for part in self._parts if isinstance(part, Character) for each in part.ranges}
        self._bounds = sorted({code for first, last in ranges for code in (first, last + 1)})
        self.start: Place = frozenset({(self._numbers[rules["root"]], 0)}), b""

    def after(self, place: Place, more: bytes) -> Place | None:
        stacks, unfinished = place
        more = unfinished + more
        text, size = utf_8_decode(more, "surrogateescape")
        for code in map(ord, text):
            move = self._id, stacks, bisect(self._bounds, code)
            if (known := _moves.get(move)) is None:
                if len(_moves) >= MAX_MOVES:
                    _moves.clear()
                known = _moves[move] = self._read(stacks, code)
            if not (stacks := known):
                return None
        return stacks, more[size:]

    def key(self, place: Place) -> Hashable | None:
        return place

    def _read(self, numbered: Numbered, code: int) -> Numbered:
        """The stacks after one more character. There are none if they would pass a limit."""
        stacks = (tuple(zip(map(self._parts.__getitem__, each[::2]), each[1::2], strict=True)) for each in numbered)
        try:
            moves = _next_characters(stacks, self._rules)
        except TooCostlyError:
            return frozenset()
        found = {after for each, after in moves if any(first <= code <= last for first, last in each.ranges)}
        if sum(map(len, found)) > MAX_OPEN:
            return frozenset()
        return frozenset(tuple(n for part, done in stack for n in (self._numbers[part], done)) for stack in found)


def stacks_of(params: StructuredOutputsParams) -> Stacks | None:
    """None unless the form is a small GBNF grammar or regex."""
    with suppress(ValueError, TooCostlyError):
        if params.regex and len(params.regex) <= MAX_REGEX and not _VERBOSE.search(params.regex):
            return Stacks({"root": _regex_tree(regex_to_lark(params.regex, "d"))})
        if params.grammar and len(params.grammar) <= MAX_GBNF:
            return Stacks(read_rules(params.grammar_text))
    return None


def _regex_tree(pattern: str) -> Node:
    budget = Budget(MAX_CLASSES)

    @cache
    def character(written: str) -> Character:
        budget.spend(not LITERAL.fullmatch(written))
        return character_of(written)

    return read_regex(pattern, "", character)
