"""Searches the states of a grammar, within an amount of work that is counted and not timed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TypeVar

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


def reachable(starts: Iterable[T], successors: Callable[[T], Iterable[T]]) -> dict[T, int]:
    """The states that these lead to, nearest first, each with its distance."""
    distances = dict.fromkeys(starts, 0)
    pending = list(distances)
    for state in pending:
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


def by_symbol(moves: Iterable[tuple[int, T]], budget: Budget) -> dict[frozenset[T], int]:
    """Each move is a set of symbols, as bits, and a target. Returns the symbols that lead to each set of targets."""
    targets = defaultdict(list)
    for symbols, target in moves:
        targets[symbols].append(target)
    groups = [reduce(or_, targets, 0)]  # of the symbols that all moves treat alike
    for symbols in targets:
        groups = [part for group in groups for part in (group & symbols, group & ~symbols) if part]
    budget.spend(len(groups) * len(targets) // 4)
    found: dict[frozenset[T], int] = defaultdict(int)
    for group in sorted(filter(None, groups)):
        found[frozenset(target for symbols in targets if symbols & group for target in targets[symbols])] |= group
    return found
