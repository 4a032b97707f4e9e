"""Finds the loops of a GBNF grammar that llguidance's lexer can match without changing the language.

GBNF has no lexer, so a translation is exact if each character is a lexeme of its own. But masks are many times faster
where a loop, such as the inside of a string, is one lexeme. The lexer never goes back: it ends a lexeme only at a byte
with which no lexeme can go on. So a loop is safe as a lexeme unless, after some text, one byte could both continue that
loop and begin another lexeme. This module looks for such texts in an automaton that accepts at least the language.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import TypeVar

from unmask.sampler.grammar.gbnf.syntax import (
    Character,
    Choice,
    Node,
    Reference,
    Repeat,
    Rules,
    Sequence,
    references,
    walk,
)

MAX_WORK = 300_000  # states made or visited. Past that no loop is a lexeme, which is slower but still exact

T = TypeVar("T")


def safe_loops(rules: Rules, regular: set[str]) -> set[Repeat]:
    """The loops that may be lexemes, where no other lexeme holds them. The `regular` rules have no recursion."""
    repeats = (node for rule in rules.values() for node in walk(rule) if isinstance(node, Repeat))
    loops = {node for node in repeats if node.most != 1 and regular.issuperset(references(node))}
    work = 0
    while loops:  # To take a loop apart makes new ends of lexemes, at which others may be unsafe.
        automaton = _Automaton(rules, loops, work)
        unsafe = automaton.unsafe_loops()
        if (work := automaton.work) > MAX_WORK:
            return set()
        if not unsafe:
            break
        loops -= unsafe
    return loops


def by_symbol(moves: Iterable[tuple[int, T]]) -> dict[frozenset[T], int]:
    """Each move is a set of symbols, as bits, and a target. Returns the symbols that lead to each set of targets."""
    targets = defaultdict(list)
    for symbols, target in moves:
        targets[symbols].append(target)
    groups = [reduce(or_, targets, 0)]  # of the symbols that all moves treat alike
    for symbols in targets:
        groups = [part for group in groups for part in (group & symbols, group & ~symbols) if part]
    found: dict[frozenset[T], int] = defaultdict(int)
    for group in filter(None, groups):
        found[frozenset(target for symbols in targets if symbols & group for target in targets[symbols])] |= group
    return found


def _first_bytes(character: Character) -> int:
    """The bytes with which it may begin in UTF-8, as bits."""
    ends = ((chr(first).encode()[0], chr(last).encode()[0]) for first, last in character.ranges)
    return reduce(or_, ((2 << last) - (1 << first) for first, last in ends))


class _Automaton:
    """A nondeterministic automaton, in which a rule returns to any of its callers and a loop has no counts.

    A state is a number. Each lies either within one lexeme or between lexemes.
    """

    def __init__(self, rules: Rules, loops: set[Repeat], work: int) -> None:
        self.work = work
        self._loops = loops
        self._lexeme_of: list[Repeat | None] = []
        self._jumps: dict[int, list[int]] = defaultdict(list)  # moves that read nothing
        self._moves: dict[int, tuple[int, int]] = {}  # the first bytes that a state reads, and the state after them
        self._ends: dict[tuple[str, Repeat | None], tuple[int, int]] = {}  # Each lexeme has its own copy of a rule.
        self._unbuilt: list[tuple[str, Repeat | None]] = []
        self._start, _ = self._rule("root", None)
        while self._unbuilt and self.work <= MAX_WORK:
            name, lexeme = self._unbuilt.pop()
            start, end = self._ends[name, lexeme]
            self._jumps[self._add(rules[name], start, lexeme)].append(end)

    def unsafe_loops(self) -> set[Repeat]:
        """Visits each set of states that a text can lead to."""
        unsafe: set[Repeat] = set()
        pending = [frozenset([self._start])]
        seen = set(pending)
        while pending and self.work <= MAX_WORK:
            states = pending.pop()
            within = self._reach(states, leaves_lexemes=False)
            after = self._reach((state for state in within if not self._lexeme_of[state]), leaves_lexemes=True)
            beginning = reduce(or_, (self._moves[state][0] for state in after & self._moves.keys()), 0)
            for state in within & self._moves.keys():
                if (lexeme := self._lexeme_of[state]) and self._moves[state][0] & beginning:
                    unsafe.add(lexeme)
            new = self._successors(within | after) - seen
            seen |= new
            pending += new
        return unsafe

    def _reach(self, states: Iterable[int], leaves_lexemes: bool) -> set[int]:
        """The states that jumps lead to. Unless it `leaves_lexemes`, it stops at those between lexemes."""
        found = list(states)
        seen = set(found)
        for state in found:
            if leaves_lexemes or self._lexeme_of[state]:
                new = set(self._jumps[state]) - seen
                seen |= new
                found += new
        self.work += len(seen)
        return seen

    def _successors(self, states: set[int]) -> set[frozenset[int]]:
        """For each byte that some of the states read, the states after it."""
        moves = [self._moves[state] for state in states & self._moves.keys()]
        successors = by_symbol(moves)
        self.work += len(successors) * len({first_bytes for first_bytes, _ in moves}) // 4
        return set(successors)

    def _add(self, node: Node, before: int, lexeme: Repeat | None) -> int:
        """Adds the states of a node that follows the state `before`, and returns its last."""
        start, end = self._state(lexeme), self._state(lexeme)
        self._jumps[before].append(start)
        match node:
            case Character():
                self._moves[start] = _first_bytes(node), end
            case Reference(name):
                first, last = self._rule(name, lexeme)
                self._jumps[start].append(first)
                self._jumps[last].append(end)
            case Sequence(items):
                for item in items:
                    start = self._add(item, start, lexeme)
                self._jumps[start].append(end)
            case Choice(items):
                for item in items:
                    self._jumps[self._add(item, start, lexeme)].append(end)
            case Repeat() if lexeme is None and node in self._loops:
                self._jumps[self._add(node, start, node)].append(end)
            case Repeat(item, least, most):
                last = self._add(item, start, lexeme)
                self._jumps[last] += [end] if most == 1 else [end, start]
                if least == 0:
                    self._jumps[start].append(end)
        return end

    def _rule(self, name: str, lexeme: Repeat | None) -> tuple[int, int]:
        if (name, lexeme) not in self._ends:
            self._ends[name, lexeme] = self._state(lexeme), self._state(lexeme)
            self._unbuilt.append((name, lexeme))
        return self._ends[name, lexeme]

    def _state(self, lexeme: Repeat | None) -> int:
        self.work += 1
        self._lexeme_of.append(lexeme)
        return len(self._lexeme_of) - 1
