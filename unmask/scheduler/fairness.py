"""Puts the requests of several callers in one line: the front gets rows first, and the end is preempted first.

A caller is the requests that came together, such as one HTTP request's `n` answers. A turn puts a caller's first few
requests ahead for `TURN` steps, after its prompt. From the front, the line holds:

1. The promoted caller, for one turn. The oldest that was left out is promoted after `TURN` steps that left one out.
2. New callers with a short prompt or a short answer, for one turn. The smallest goes first.
3. Callers whose answers are short in all.
4. Every other caller's first request, then every caller's second, and so on.

Among equals the oldest caller goes first. The front always runs, and two promotions are at least `TURN` steps apart.
So the first in part 2 waits for at most one turn, and ends within 2 * `TURN` steps if it needs no more than `TURN`. The
oldest caller of all is promoted again and again if it has to be, so it always ends too.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from unmask.scheduler.request import Request, ScheduledRequest

TURN = 24  # steps: enough for 16 tokens at one a step, with the forwards that only store a block
REQUESTS_IN_TURN = 4  # of a caller's; more would let a large `n` preempt everyone
SHORT = 128  # tokens. A long prompt with a long answer gets no first turn, since it would often be computed twice
PROMOTED, NEW, SHORT_ANSWERS, OTHERS = range(4)


@dataclass(slots=True, eq=False)
class Caller:
    arrival: int  # older callers have lower numbers
    turn: float  # the steps that are left of its turn
    answer_tokens: int = 0  # the most that its requests could write, when they came
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)  # oldest first; of a pair, the leader

    @property
    def first(self) -> Request:
        return next(iter(self.requests))


class Line:
    def __init__(self, max_rows: int) -> None:
        self.callers: OrderedDict[Hashable, Caller] = OrderedDict()  # oldest first
        self._max_rows = max_rows
        self._arrivals = count()
        self._promoted: Caller | None = None
        self._in_turn: set[Caller] = set()  # those with steps left of a turn
        self._left_out: list[Caller] = []  # since the last promotion: the oldest one that each step left out
        self._order: list[Request] | None = None  # None when it has to be worked out again
        self._ranks: dict[Request, tuple[int, int]] = {}  # each request's part of `_order`, and its place in that part

    def add(self, request: Request) -> None:
        plan = request.plan
        if not (caller := self.callers.get(request.caller)):
            # The first window does not count, since a whole block or canvas is denoised however short the answer is.
            is_short = plan.window_start <= SHORT or request.max_length - len(plan.tokens) <= SHORT
            turn = self._turn_of(request) if is_short else 0
            caller = self.callers[request.caller] = Caller(next(self._arrivals), turn)
            if turn:
                self._in_turn.add(caller)
        caller.requests[request] = None
        caller.answer_tokens += request.max_length - plan.window_start
        self._order = None

    def remove(self, request: Request) -> None:
        caller = self.callers[request.caller]
        del caller.requests[request]
        if not caller.requests:
            del self.callers[request.caller]
            self._end_turn(caller)
        self._order, self._ranks = None, {}

    def order(self) -> list[Request]:
        """Every request, running or waiting, from the front of the line to its end. A pair stays together."""
        if self._order is None:
            self._ranks = {}
            for caller in self.callers.values():
                for number, request in enumerate(caller.requests):
                    self._ranks[request] = rank = self._rank(caller, number)
                    if request.partner:
                        self._ranks[request.partner] = rank
            self._order = sorted(self._ranks, key=self._ranks.__getitem__)  # it is stable, so the oldest stay first
        return self._order

    def may_preempt(self, waiting: Request, running: Request) -> bool:
        """Whether a request may take the place of one behind it.

        One of part 4 spares every caller's first request, so that long answers do not keep recomputing each other. But
        the front has to run, and so does the second of a pair whose first is in.
        """
        if self._ranks[waiting][0] != OTHERS or waiting is self.order()[0] or waiting.follows:
            return True
        return self._ranks[running] > (OTHERS, 0)

    def record(self, scheduled: list[ScheduledRequest], without_rows: list[Request]) -> None:
        """Counts a step against the turns of those that ran in it, and promotes a caller if one is due.

        A lack of pages counts only for the oldest caller, since a promotion then costs others theirs.
        """
        if not self._in_turn and len(scheduled) == len(self.order()):
            return
        served = {rows.request: rows for rows in scheduled}
        if not self._promoted:
            short_of_rows = (self.callers[request.caller] for request in without_rows)
            due = [next(iter(self.callers.values())), *(caller for caller in short_of_rows if caller.turn <= 0)]
            if left_out := [caller for caller in due if caller.first not in served]:
                self._left_out.append(min(left_out, key=attrgetter("arrival")))
        for caller in list(self._in_turn):
            if rows := served.get(caller.first):
                caller.turn -= 1 if rows.whole else rows.count / self._max_rows
                if caller.turn <= 0:
                    self._end_turn(caller)
        if len(self._left_out) == TURN:
            self._promote()

    def _rank(self, caller: Caller, number: int) -> tuple[int, int]:
        """The part of the line for the caller's request with this number, and its place there."""
        if caller.turn > 0 and number < REQUESTS_IN_TURN:
            size = max(caller.first.max_length, SHORT)  # sizes within a power of two count as equal
            return PROMOTED if caller is self._promoted else NEW, (size - 1).bit_length()
        return SHORT_ANSWERS if caller.answer_tokens <= SHORT else OTHERS, number

    def _promote(self) -> None:
        unfinished = [caller for caller in self._left_out if caller.requests]
        self._promoted = min(unfinished, key=attrgetter("arrival"), default=None)
        if self._promoted:
            self._promoted.turn = self._turn_of(self._promoted.first)
            self._in_turn.add(self._promoted)
        self._left_out, self._order = [], None

    def _end_turn(self, caller: Caller) -> None:
        self._in_turn.discard(caller)
        if caller is self._promoted:
            self._promoted = None
        self._order = None

    def _turn_of(self, request: Request) -> int:
        """`TURN`, and the full steps that it takes to compute the tokens before the request's window."""
        return TURN + request.plan.window_start // self._max_rows
