"""Explores the states of an automaton, and finds those from which it can end."""

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def explore(
    start: T, successors: Callable[[T], Iterable[T]], most: int, deadline: float, rank: Callable[[T], int] = lambda _: 0
) -> dict[T, list[T] | None]:
    """Each state's successors, or None for a state that was found and not visited.

    It visits the lowest `rank` first, and stops at `most` states or when the process's time passes `deadline`.
    """
    graph: dict[T, list[T] | None] = {start: None}
    pending = [(0, 0, start)]
    while pending and len(graph) < most and time.process_time() < deadline:
        state = heapq.heappop(pending)[-1]
        graph[state] = targets = list(successors(state))
        for target in targets:
            if target not in graph:
                heapq.heappush(pending, (rank(target), len(graph), target))
                graph[target] = None
    return graph


def may_end(graph: Mapping[T, list[T] | None], is_end: Callable[[T], bool]) -> set[T]:
    """The states that lead to an end, or to a state that was not visited."""
    sources = defaultdict(list)
    for state, targets in graph.items():
        for target in targets or ():
            sources[target].append(state)
    found = [state for state, targets in graph.items() if targets is None or is_end(state)]
    seen = set(found)
    for state in found:
        found += (unseen := set(sources[state]) - seen)
        seen |= unseen
    return seen
