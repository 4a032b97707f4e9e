"""Searches the states of a grammar. A set of symbols or of terminals is the bits of a number."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import or_
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class TooCostlyError(Exception):
    """A search has used up its budget."""


@dataclass(slots=True)
class Budget:
    left: int

    def spend(self, work: int) -> None:
        self.left -= work
        if self.left < 0:
            raise TooCostlyError


def reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T]], most: float = inf) -> dict[T, int]:
    """The states that these lead to, nearest first, each with its distance. Raises a `TooCostlyError` past `most`."""
    distances = dict.fromkeys(starts, 0)
    pending = list(distances)
    for state in pending:
        if len(pending) > most:
            raise TooCostlyError
        for target in successors(state):
            if target not in distances:
                distances[target] = distances[state] + 1
                pending.append(target)
    return distances


def leading_to(ends: Iterable[T], successors: Mapping[T, Iterable[T]]) -> set[T]:
    """The states from which one of the `ends` can be reached."""
    sources = defaultdict(list)
    for state, targets in successors.items():
        for target in targets:
            sources[target].append(state)
    return set(reachable(ends, sources.__getitem__))


def by_symbol(moves: Iterable[tuple[int, T]]) -> dict[frozenset[T], int]:
    """Each move is a set of symbols, as bits, and a target. Returns the symbols that lead to each set of targets."""
    targets = defaultdict(list)
    for symbols, target in moves:
        targets[symbols].append(target)
    groups: dict[int, list[T]] = {}  # by the symbols that all moves so far treat alike
    seen = 0
    for symbols, own in targets.items():
        for group in [group for group in groups if group & symbols] if symbols & seen else ():
            earlier = groups.pop(group)
            groups[group & symbols], groups[group & ~symbols] = earlier + own, earlier
        groups[symbols & ~seen] = own
        seen |= symbols
    found: dict[frozenset[T], int] = defaultdict(int)
    for group in sorted(filter(None, groups)):
        found[frozenset(groups[group])] |= group
    return found


def union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def members(bits: int) -> Iterator[int]:
    """The numbers of the bits that are set."""
    while bits:
        yield (number := bits.bit_length() - 1)
        bits ^= 1 << number


class Fixpoint(Generic[T]):
    """A function whose values are sets, and may depend on each other in circles. It gives the least that fit.

    `compute` may call the fixpoint, and then gets what is known so far. It runs again whenever that grows.
    """

    def __init__(self, compute: Callable[[T], int]) -> None:
        self._compute = compute
        self._values: dict[T, int] = {}
        self._readers: dict[T, dict[T, None]] = defaultdict(dict)
        self._pending: dict[T, None] = {}  # The last runs first, and a key that is added again keeps its place.
        self._running: T | None = None

    def __call__(self, key: T) -> int:
        if key not in self._values:
            self._values[key] = 0
            self._pending |= dict.fromkeys([key] if self._running is None else [self._running, key])
        if self._running is not None:
            self._readers[key][self._running] = None
            return self._values[key]
        while self._pending:
            self._running = running = self._pending.popitem()[0]
            if new := self._compute(running) & ~self._values[running]:
                self._values[running] |= new
                self._pending |= self._readers[running]
        self._running = None
        return self._values[key]
