"""Refuses a Lark grammar in which an answer could get stuck.

llguidance's lexer matches the terminals that the parser allows, all at once. It ends one only at a byte with which none
can go on, and never goes back. This module follows that lexer and parser through their states, and looks for one that
leads to no end. There may be endlessly many states, and those beyond its budget count as good.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, reduce
from operator import or_

from unmask.sampler.grammar.gbnf.syntax import refuse_endless
from unmask.sampler.grammar.graph import Budget, TooCostlyError, by_symbol, leading_to
from unmask.sampler.grammar.lark.earley import START, Item, Row
from unmask.sampler.grammar.lark.syntax import IGNORED, Lark, read_lark
from unmask.sampler.grammar.lark.terminals import State, first_state

MAX_WORK = 60_000  # items and moves. Work is counted and not timed, so that a grammar is always treated alike.

_SWALLOWS = (
    "an answer could never end after {}, which swallows what must follow it: Lark's lexer takes the longest match."
    " Keep that text out of it, use a [lazy] rule, or write the grammar in GBNF"
)

Place = tuple[Row, frozenset[State]]  # the parser's row, and where the lexer is in each terminal that it may be reading


def refuse_dead_ends(text: str) -> None:
    """Raises a `ValueError` that names the rule or terminal at fault."""
    if (lark := read_lark(text)) is None:
        return
    refuse_endless(lark.rules, "start")
    reader = _Reader(lark)
    graph = reader.explore()
    unvisited = {target for targets in graph.values() for target in targets} - graph.keys()
    good = leading_to([*unvisited, *filter(reader.may_end, graph)], graph)
    # Many working grammars ignore a comment even where no line may end. An answer has no need to write one there.
    if stuck := [place for place in graph if place not in good and not reader.is_in_comment(place)]:
        raise ValueError(reader.explain(stuck))


class _Reader:
    def __init__(self, lark: Lark) -> None:
        self._lark, self._budget = lark, Budget(MAX_WORK)
        self._first_state = cache(lambda terminal: first_state(terminal, lark.terminals, self._budget))
        self._row, self._moves = cache(self._new_row), cache(self._find_moves)
        self._after, self._next_moves = cache(self._find_after), cache(self._find_next_moves)
        self._ranks: dict[Row, int] = {}  # how many earlier rows allow the same terminals
        self._alike = Counter[frozenset[str]]()

    def explore(self) -> dict[Place, list[Place]]:
        """The successors of each place that the budget lasts for. New parts come before deeper recursion."""
        graph: dict[Place, list[Place]] = {}
        with suppress(TooCostlyError):
            start: Place = self._row(frozenset([START])), frozenset()
            pending, seen = [(0, 0, start)], {start}
            while pending:
                place = heapq.heappop(pending)[-1]
                targets = list(self._successors(place))
                self._budget.spend(1 + len(place[1]) + len(targets))
                graph[place] = targets
                for target in targets:
                    if target not in seen:
                        seen.add(target)
                        heapq.heappush(pending, (self._ranks[target[0]], len(seen), target))
        return graph

    def _successors(self, place: Place) -> Iterator[Place]:
        row, states = place
        if not states:  # Nothing is ignored before the first terminal.
            yield from ((row, target) for target in self._moves(frozenset(map(self._first_state, row.after))))
        yield from ((row, target) for target in self._going_on(states))
        if after := self._after(place):
            taken = self._taken(states)
            yield from ((after, target) for target, symbols in self._next_moves(after).items() if symbols & ~taken)

    def may_end(self, place: Place) -> bool:
        """Whether the answer is whole here, or the lexer may also be in a terminal of which nothing is known."""
        row = self._after(place) if place[1] else place[0]
        allowed = self._with_ignored(place[0])
        return bool(row and row.accepts) or any(self._first_state(terminal).is_unknown for terminal in allowed)

    def is_in_comment(self, place: Place) -> bool:
        """Whether it is within ignored text other than a space."""
        spaced = {target for symbols, target in self._first_state(IGNORED).moves if symbols >> ord(" ") & 1}
        return _names(place[1]) == {IGNORED} and place[1] != spaced

    def explain(self, stuck: list[Place]) -> str:
        for place in stuck:
            after, taken = self._after(place), self._taken(place[1])
            if after and (lost := [symbols & taken for symbols in self._next_moves(after).values() if symbols & taken]):
                greedy = (state for state in place[1] if any(symbols & lost[0] for symbols, _ in state.moves))
                return _SWALLOWS.format(min(_names(greedy)))
        where = f"after {min(_names(stuck[-1][1]))}" if stuck[-1][1] else "from the rule start"
        return f"an answer could never end {where}: what must follow matches nothing, or is read as another terminal"

    def _new_row(self, kernel: frozenset[Item]) -> Row:
        row = Row(kernel, self._lark.rules, lambda terminal: self._first_state(terminal).accepts, self._budget)
        self._ranks[row] = self._alike[terminals := frozenset(row.after)]
        self._alike[terminals] += 1
        return row

    def _find_after(self, place: Place) -> Row | None:
        """The parser's row if the lexer ends a terminal here."""
        row, states = place
        matched = {state.terminal for state in states if state.accepts}
        matched = matched & self._lark.lazy or matched
        if IGNORED in matched:
            return row
        return self._row(frozenset(item for name in matched for item in row.after[name])) if matched else None

    def _find_next_moves(self, row: Row) -> dict[frozenset[State], int]:
        """The moves that begin a terminal in this row."""
        return self._moves(frozenset(map(self._first_state, self._with_ignored(row))))

    def _with_ignored(self, row: Row) -> list[str]:
        return [*row.after, IGNORED] if row.after and IGNORED in self._lark.terminals else [*row.after]

    def _find_moves(self, states: frozenset[State]) -> dict[frozenset[State], int]:
        return by_symbol((move for state in states for move in state.moves), self._budget)

    def _going_on(self, states: frozenset[State]) -> dict[frozenset[State], int]:
        """The moves within the present terminals. There are none once a lazy one has matched."""
        has_ended = any(state.accepts and state.terminal in self._lark.lazy for state in states)
        return {} if has_ended else self._moves(states)

    def _taken(self, states: frozenset[State]) -> int:
        return reduce(or_, self._going_on(states).values(), 0)


def _names(states: Iterable[State]) -> set[str]:
    return {state.terminal[:100] for state in states}
