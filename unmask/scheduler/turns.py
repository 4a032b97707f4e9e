"""Who goes first, and who gives way, when several callers want more rows, slots or pages than there are."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter

from unmask.scheduler.request import Request, ScheduledRequest

SMALL = 1 / 16  # a share of the engine. Callers that want less are not told apart by size
GRACE = 24  # the whole steps' worth for which a small caller goes before all others
LOOKAHEAD = 64  # callers with nothing running that a step considers, so that a long queue costs no time
QUANTUM = 16  # the steps that a request gets after a preemption before it has to give way again


@dataclass(slots=True, eq=False)
class Caller:
    """The requests that came together. Among themselves they are first come, first served."""

    running: dict[str, Request] = field(default_factory=dict)
    waiting: OrderedDict[str, Request] = field(default_factory=OrderedDict)
    served: float = 0  # the sum of its shares of crowded steps

    @property
    def tier(self) -> int:
        """Rises once it has had 16 whole steps' worth, and then whenever that has grown eightfold."""
        return int(self.served / 4).bit_length() // 3


class Turns:
    """A share is a fraction of whichever resource it takes most of, as in dominant resource fairness."""

    def __init__(self, max_requests: int, max_rows: int, kv_slots: int) -> None:
        self.callers: OrderedDict[Hashable, Caller] = OrderedDict()  # oldest first
        self._max_requests, self._max_rows, self._kv_slots = max_requests, max_rows, kv_slots

    def line(self, by_age: bool) -> list[Request]:
        """The order in which requests get a step's rows: the oldest caller's first, or else the lightest.

        Small callers are the lightest, at first. Then come those that have been served least, and among them the
        requests that leave their caller with the least share.
        """
        ranked: list[tuple[tuple[int, int], Request]] = []
        idle = 0
        for caller in self.callers.values():
            if caller.running or (idle := idle + 1) <= LOOKAHEAD:
                ranked += self._ranked(caller)
        return [request for _, request in (ranked if by_age else sorted(ranked, key=itemgetter(0)))]

    def charge(self, scheduled: list[ScheduledRequest]) -> None:
        """Those that ran pay for the whole step, since what they left over was too little for the others."""
        shares = [self._share(rows.request, rows.end - rows.start) for rows in scheduled]
        used = min(sum(shares), 1)
        for rows, share in zip(scheduled, shares, strict=True):
            self.callers[rows.request.caller].served += share / used

    def newest_of_largest(self) -> Request:
        """The request to preempt when pages run out. It is the oldest caller's first only if no other runs."""
        caller = max(reversed(self.callers.values()), key=_num_running)
        return next(reversed(caller.running.values()))

    def yielding_to(self, request: Request) -> Request | None:
        """A running request whose caller holds too much to keep this waiting one out."""
        own = self.callers[request.caller]
        wanted = self._memory([*own.running.values(), request])
        others = (caller for caller in self.callers.values() if caller.running and caller is not own)
        if not (heaviest := max(others, key=lambda caller: self._memory([*caller.running.values()]), default=None)):
            return None
        *older, newest = held = list(heaviest.running.values())
        heavier = self._memory(held) > max(1.5 * wanted, 2 * SMALL)
        if older and older != [newest.partner]:
            return newest if heavier else None
        # Its last request, which can be slow to compute again, stays unless it holds most of the pool.
        had_its_turn = not held[0].preemptions or held[0].windows >= QUANTUM
        holds_most = 2 * sum(len(each.plan.tokens) for each in held) > self._kv_slots
        return newest if holds_most and had_its_turn and (heavier or heaviest.tier > own.tier + 1) else None

    def _memory(self, requests: list[Request]) -> float:
        return max(len(requests) / self._max_requests, sum(len(each.plan.tokens) for each in requests) / self._kv_slots)

    def _ranked(self, caller: Caller) -> list[tuple[tuple[int, int], Request]]:
        levels, share = [], 0.0
        for request in chain(caller.running.values(), islice(caller.waiting.values(), self._max_requests)):
            if not request.follows:  # a pair stays together
                if share > 1 and not request.pages:
                    break
                share += self._share(request, _rows_wanted(request)) * (2 if request.partner else 1)
            levels.append((int(share / SMALL).bit_length(), request))
        tier = -1 if share < SMALL and caller.served < GRACE else caller.tier
        return [((tier, level), request) for level, request in levels]

    def _share(self, request: Request, rows: int) -> float:
        return min(max(rows / self._max_rows, 1 / self._max_requests, len(request.plan.tokens) / self._kv_slots), 1)


def _rows_wanted(request: Request) -> int:
    """A prompt's rows count once it runs, so that a long one keeps its place in the queue."""
    plan = request.plan
    start = min(request.num_computed_tokens, plan.window_start) if request.pages else plan.window_start
    return (plan.window_end or len(plan.tokens)) - start


def _num_running(caller: Caller) -> int:
    """A pair counts as one."""
    return sum(not request.follows for request in caller.running.values())
