"""Makes an automaton of each terminal, and follows several of them at once, as llguidance's lexer does.

A *symbol* is a range of characters that no terminal tells apart. A terminal that is too large to follow gets an
automaton that matches more than it does.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise

from unmask.sampler.grammar.gbnf.syntax import (
    Character,
    Choice,
    Complement,
    Intersection,
    Node,
    Repeat,
    Sequence,
    children,
)
from unmask.sampler.grammar.graph import Budget, TooCostlyError, by_symbol, leading_to, members, reachable, union
from unmask.sampler.grammar.lark.terminals import ANY_TEXT, END_CODE, INVALID_CODE, LAST_CODE, MAX_COUNT, Terminal

MAX_POINTS, MAX_STATES = 5000, 1000  # of one terminal

# For each first byte of UTF-8 beyond ASCII, the first character that has it. Then comes the end of Unicode.
_LEADS = [*range(2**7, 2**11, 2**6), 2**11, *range(2**12, 2**16, 2**12), 2**16, *range(2**18, END_CODE, 2**18)]
_LEADS += [END_CODE]
# What `~` matches. llguidance spells a special token in bytes that are not UTF-8, so that is among it.
_ANY_BYTE = Character((*ANY_TEXT.ranges, (INVALID_CODE, LAST_CODE)))


class Alphabet:
    """Gives each symbol a bit. Each character of ASCII is a symbol, with the bit of its code."""

    def __init__(self, trees: Iterable[Node]) -> None:
        characters = [node for node in reachable(trees, children) if isinstance(node, Character)]
        bounds = {code for each in characters for first, last in each.ranges for code in (first, last + 1)}
        bounds.update(range(128), _LEADS, [0xD800, END_CODE + 1, INVALID_CODE, INVALID_CODE + 1, LAST_CODE + 1])
        self._bounds = sorted(bounds)
        self.all, self.text = self.span(0, LAST_CODE), self.span(0, 0xD7FF) | self.span(0xE000, END_CODE - 1)
        self._by_byte = {code: 1 << code for code in range(128)}
        self._by_byte |= {chr(first).encode()[0]: self.span(first, end - 1) for first, end in pairwise(_LEADS)}
        self.symbols = cache(lambda character: union(self.span(*each) for each in character.ranges))
        self.by_first_byte = cache(self._by_first_byte)

    def span(self, first: int, last: int) -> int:
        return (1 << bisect_left(self._bounds, last + 1)) - (1 << bisect_left(self._bounds, first))

    def beginning_with(self, first_bytes: int) -> int:
        return union(self._by_byte.get(byte, 0) for byte in members(first_bytes))

    def _by_first_byte(self, symbols: int) -> int:
        """With all that begin with the same byte as one of them. The lexer ends a terminal by that byte alone."""
        return symbols | union(group for group in self._by_byte.values() if group & symbols)


@dataclass(slots=True, eq=False)
class Point:
    """A state of one terminal's automaton. Without symbols it leads on at once, or if it has no target, is the end."""

    terminal: int  # as a bit
    symbols: int
    targets: list["Point"]


@dataclass(eq=False)
class State:
    """Where the lexer is in all the terminals that it is reading."""

    points: frozenset[Point]
    state_at: Callable[[frozenset[Point]], "State"] = field(repr=False)

    def __post_init__(self) -> None:
        self.alive = union(point.terminal for point in self.points)
        self.matched = union(point.terminal for point in self.points if not point.symbols)

    @cached_property
    def moves(self) -> list[tuple[int, "State"]]:
        moves = by_symbol((point.symbols, point.targets[0]) for point in self.points if point.symbols)
        return [(symbols, self.state_at(targets)) for targets, symbols in moves.items()]

    def taken(self, by: int = -1) -> int:
        """The symbols with which these terminals go on."""
        return union(point.symbols for point in self.points if point.terminal & by)


@dataclass(frozen=True, slots=True)
class Automaton:
    start: frozenset[Point]  # those that read the first character
    can_be_empty: bool
    is_exact: bool
    is_finite: bool = False  # Any match can be made longer until nothing can be added. Only set if it is not exact.
    ends_anywhere: bool = False  # Any text that can begin it is a match. Only set if it is not exact.

    @property
    def first(self) -> int:
        return union(point.symbols for point in self.start)


class Automata:
    """`of` has each terminal's automaton. Equal sets of points give the same `State`, whose moves are found once."""

    def __init__(self, terminals: list[Terminal], beginning: Callable[[Terminal], tuple[int, bool]]) -> None:
        self.alphabet, self._beginning = Alphabet(terminal.tree for terminal in terminals), beginning
        interned = cache(lambda points: State(points, self.state_at))
        self.state_at: Callable[[frozenset[Point]], State] = cache(lambda points: interned(_reading(points)))
        self.of = [self._automaton(terminal, 1 << number) for number, terminal in enumerate(terminals)]

    def _automaton(self, terminal: Terminal, bit: int) -> Automaton:
        with suppress(TooCostlyError):
            if terminal.is_exact:
                points = self._start(terminal, bit, is_exact=True)
                start = frozenset(point for point in points if point.symbols)
                return Automaton(start, start != points, is_exact=True)
        nodes = list(reachable([terminal.tree], children))
        try:
            points = self._start(terminal, bit, is_exact=False)
            ends_anywhere = not any(map(_loses_a_demand, nodes)) and self._always_matches(points)
        except TooCostlyError:
            points, ends_anywhere = self._any_run_of(nodes, bit), False
        first_bytes, can_be_empty = self._beginning(terminal)
        first = self.alphabet.beginning_with(first_bytes)
        start = frozenset(Point(bit, point.symbols & first, point.targets) for point in points if point.symbols & first)
        is_finite = terminal.max_tokens > 0 or _is_finite(terminal.tree)
        return Automaton(start, can_be_empty, False, is_finite, ends_anywhere)

    def _always_matches(self, start: frozenset[Point]) -> bool:
        """Whether each character that it reads completes a match."""
        points = reachable(start, lambda point: point.targets)
        return all(self.state_at(frozenset(point.targets)).matched for point in points if point.symbols)

    def _any_run_of(self, nodes: list[Node], bit: int) -> frozenset[Point]:
        """The roughest automaton, which knows only the characters of a terminal."""
        has_complement = any(isinstance(node, Complement) for node in nodes)
        characters = [_ANY_BYTE] if has_complement else [node for node in nodes if isinstance(node, Character)]
        loop = Point(bit, 0, [Point(bit, 0, [])])
        loop.targets.append(Point(bit, union(map(self.alphabet.symbols, characters)), [loop]))
        return _reading([loop])

    def _start(self, terminal: Terminal, bit: int, is_exact: bool) -> frozenset[Point]:
        """Raises a `TooCostlyError` if the automaton is too large."""
        budget = Budget(len(terminal.name) + 1 if terminal.is_literal else MAX_POINTS)
        start = _Builder(self, bit, is_exact, budget).whole(terminal.tree)
        if not terminal.is_literal:
            reachable([start], lambda state: (after for _, after in state.moves), MAX_STATES)
        return start.points


class _Builder:
    """Builds an automaton from its end backwards. None stands for a point from which no end can be reached.

    Unless it `is_exact`, any count becomes `*` or `+`, `&` keeps one side, and `~` matches anything.
    """

    def __init__(self, automata: Automata, bit: int, is_exact: bool, budget: Budget) -> None:
        self._automata, self._bit, self._is_exact, self._budget = automata, bit, is_exact, budget

    def whole(self, tree: Node) -> State:
        start = self._before(tree, Point(self._bit, 0, []))
        return self._automata.state_at(frozenset([start] if start else []))

    def _before(self, node: Node, after: Point | None) -> Point | None:
        """The point from which the node is read, and then `after`."""
        self._budget.spend(1)
        match node:
            case _ if after is None:
                return None
            case Character(ranges):
                return Point(self._bit, self._automata.alphabet.symbols(node), [after]) if ranges else None
            case Sequence(items):
                for item in reversed(items):
                    after = self._before(item, after)
                return after
            case Choice(items):
                return self._fork(self._before(item, after) for item in items)
            case Repeat():
                return self._repeated(node, after)
            case Intersection(items) if not self._is_exact:
                return self._before(min(items, key=_is_complement), after)
            case Complement() if not self._is_exact:
                return self._before(Repeat(_ANY_BYTE, 0, None), after)
            case Intersection(items):
                return self._product([(item, True) for item in items], after)
            case Complement(item):
                return self._product([(Repeat(_ANY_BYTE, 0, None), True), (item, False)], after)
        raise AssertionError(node)

    def _repeated(self, node: Repeat, after: Point) -> Point | None:
        least, most = node.least, node.most
        if not self._is_exact and max(least, most or 0) > 1:
            least, most = min(least, 1), None
        if max(least, most or 0) > MAX_COUNT:
            raise TooCostlyError
        start: Point | None = after
        if most is None:
            start = Point(self._bit, 0, [after])
            start.targets += filter(None, [self._before(node.item, start)])
        for _ in range(least, most or 0):
            start = self._fork([self._before(node.item, start), after])
        for _ in range(least):
            start = self._before(node.item, start)
        return start

    def _product(self, sides: list[tuple[Node, bool]], after: Point) -> Point | None:
        """Reads a text that each side matches, or that it does not if it comes with False."""

        @cache
        def moves(states: frozenset[tuple[int, State]]) -> dict[frozenset[tuple[int, State]], int]:
            return by_symbol((symbols, (side, target)) for side, state in states for symbols, target in state.moves)

        start = frozenset(enumerate(self.whole(node) for node, _ in sides))
        graph = {states: moves(states) for states in reachable([start], moves, MAX_STATES)}
        wanted = {side for side, (_, is_wanted) in enumerate(sides) if is_wanted}
        ends = {states for states in graph if {side for side, state in states if state.matched} == wanted}
        points = {states: Point(self._bit, 0, [after] * (states in ends)) for states in leading_to(ends, graph)}
        self._budget.spend(len(graph))
        for states, point in points.items():
            onward = ((symbols, points[target]) for target, symbols in graph[states].items() if target in points)
            point.targets += [Point(self._bit, symbols, [target]) for symbols, target in onward]
        return points.get(start)

    def _fork(self, points: Iterable[Point | None]) -> Point | None:
        targets = list(filter(None, points))
        return Point(self._bit, 0, targets) if targets else None


def _reading(points: Iterable[Point]) -> frozenset[Point]:
    """The points that read a character or end a terminal, and that these lead to without reading."""
    near = reachable(points, lambda point: () if point.symbols else point.targets)
    return frozenset(point for point in near if point.symbols or not point.targets)


def _loses_a_demand(node: Node) -> bool:
    """Whether an automaton that is not exact drops more of this node than an upper limit."""
    return isinstance(node, Intersection | Complement) or (isinstance(node, Repeat) and node.least > 1)


def _is_complement(node: Node) -> bool:
    return isinstance(node, Complement) or (len(inner := children(node)) == 1 and _is_complement(inner[0]))


def _is_finite(tree: Node) -> bool:
    @cache
    def is_finite(node: Node) -> bool:
        if isinstance(node, Complement) or (isinstance(node, Repeat) and node.most is None):
            return False
        return (any if isinstance(node, Intersection) else all)(map(is_finite, children(node)))

    return is_finite(tree)
