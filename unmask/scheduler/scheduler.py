"""Chooses the rows of each step, under budgets for rows, requests and pages."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice

from unmask.scheduler.block_manager import BlockManager
from unmask.scheduler.request import Request, ScheduledRequest
from unmask.scheduler.turns import Caller, Turns

AGE_PERIOD = 4  # one crowded step in so many goes by age, so that a stream of light callers cannot stop a heavy one


class Scheduler:
    """First come, first served, until several callers want more than there is. Then they take turns.

    Requests that could never fit have been refused, so the oldest always advances.
    """

    def __init__(self, pool: BlockManager, max_requests: int, max_rows: int) -> None:
        self.pool = pool
        self.max_requests = max_requests
        self.max_rows = max_rows
        self.waiting: OrderedDict[str, Request] = OrderedDict()
        self.running: dict[str, Request] = {}  # oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(max_requests)))
        self._paired: set[Request] = set()
        self._turns = Turns(max_requests, max_rows, pool.slots)
        self._callers = self._turns.callers
        self._crowded_steps = 0  # in a row, that left a request out

    def add(self, request: Request, caller: Hashable = None) -> None:
        own = self._callers.setdefault(caller, Caller())
        for each in _with_partner(request):
            each.caller = caller
            self.waiting[each.id] = own.waiting[each.id] = each
        if request.partner:
            self._paired.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request in any phase."""
        if own := self._callers.get(request.caller):
            for each in _with_partner(request):
                self._release(each)
            self._paired.discard(request)
            if not (own.running or own.waiting):
                del self._callers[request.caller]

    def schedule(self) -> list[ScheduledRequest]:
        if self._crowded_steps and len(self._callers) > 1:
            by_age = not self._crowded_steps % AGE_PERIOD
            scheduled = self._take_turns(by_age) or self._take_turns(by_age=True)
        else:
            scheduled = self._first_come()
        crowded = self.waiting or len(scheduled) < len(self.running)
        self._crowded_steps = self._crowded_steps + 1 if crowded else 0
        return scheduled

    def complete(self, rows: ScheduledRequest) -> None:
        """Records that the rows have been launched. Call it before the plan changes."""
        request, plan = rows.request, rows.request.plan
        request.windows += rows.whole
        if request.num_computed_tokens != plan.shareable or plan.reusable:
            held = max(request.num_computed_tokens, rows.end)
            request.num_computed_tokens = min(held, max(plan.shareable, plan.reusable))
            self.pool.publish(request, min(held, plan.shareable))

    def preempt(self, request: Request | None = None) -> Request:
        """Takes a running request's pages, by default the newest's, and puts it first in the queue."""
        request = request or next(reversed(self.running.values()))
        self._release(request)
        request.plan.preempted()
        request.windows = 0
        request.preemptions += 1
        self.preemptions += 1
        for queue in (self.waiting, self._callers[request.caller].waiting):
            queue[request.id] = request
            queue.move_to_end(request.id, last=False)
        return request

    def _first_come(self) -> list[ScheduledRequest]:
        scheduled = []
        budget, page_size, slides = self.max_rows, self.pool.page_size, self.pool.window
        everyone_runs = True
        for request in list(self.running.values()):
            held = len(request.pages) * page_size  # 0 if an older request has just preempted it
            plan, computed = request.plan, request.num_computed_tokens
            start = computed if computed < plan.window_start else plan.window_start  # `min` is slower
            rows = self._rows(request, start, budget) if held else None
            if rows and ((len(plan.tokens) <= held and not slides) or self._grow(rows, self.preempt)):
                scheduled.append(rows)
                budget -= rows.end - rows.start
            else:
                everyone_runs = False
        if everyone_runs and self.waiting and self._free_slots:
            computing = _pages_to_come(self.running.values())
            for request in list(islice(self.waiting.values(), len(self._free_slots))):
                if (hits := self._hits(request, computing)) is None:
                    continue
                if not (rows := self._admit(request, hits, budget, computing)):
                    break
                scheduled.append(rows)
                budget -= rows.end - rows.start
        return _without_half_pairs(scheduled) if self._paired else scheduled

    def _take_turns(self, by_age: bool) -> list[ScheduledRequest]:
        served: dict[Request, ScheduledRequest] = {}
        stalled: set[Hashable] = set()  # the callers that may start no more requests in this step
        budget, admitting, computing = self.max_rows, True, _pages_to_come(self.running.values())

        def take_from(victim: Request | None) -> Request | None:
            if victim is None or victim in served or victim.partner in served:
                return None
            for each in sorted(_with_partner(victim), key=lambda each: not each.follows):
                if each.pages:
                    self.preempt(each)
            stalled.add(victim.caller)
            return victim

        def largest() -> Request | None:
            return take_from(self._turns.newest_of_largest())

        def heavier_than(request: Request) -> Request | None:
            victim = take_from(self._turns.yielding_to(request))
            if victim and not self._callers[victim.caller].running:  # or age would win the pages straight back
                self._callers.move_to_end(victim.caller)
                self._callers.move_to_end(request.caller, last=False)
            return victim

        line = self._turns.line(by_age)
        for request in line:
            rows = None
            if request.pages:
                rows = self._rows(request, min(request.num_computed_tokens, request.plan.window_start), budget)
                rows = rows if rows and self._grow(rows, largest) else None
            elif admitting and request.caller not in stalled:
                if (hits := self._hits(request, computing)) is None:
                    continue
                is_oldest = by_age and line[0] in (request, request.partner)
                make_room = largest if is_oldest else partial(heavier_than, request)
                rows = self._admit(request, hits, budget, computing, make_room)
                admitting = bool(rows or self._callers[request.caller].running)  # else it keeps its place in line
            if rows:
                served[request] = rows
                budget -= rows.end - rows.start
            else:
                stalled.add(request.caller)
        scheduled = _without_half_pairs(list(served.values()))
        self._turns.charge(scheduled)
        return scheduled

    def _rows(self, request: Request, start: int, budget: int) -> ScheduledRequest | None:
        plan = request.plan
        end = plan.window_end or len(plan.tokens)
        if end - start <= budget:
            return ScheduledRequest(request, start, end, True)
        if request.windows and end - start <= self.max_rows:
            return None  # cutting it would spend a forward on storing a block alone
        cut = plan.layout.cut(min(start + budget, plan.window_start))
        return ScheduledRequest(request, start, cut, False) if cut > start else None

    def _grow(self, rows: ScheduledRequest, make_room: Callable[[], Request | None]) -> bool:
        """Preempts until the request has its pages, or is itself preempted, or no other can be."""
        request = rows.request
        while not (self.pool.grow(request) and self.pool.grow_sliding(request, rows.end)):
            if not (make_room() and request.pages):
                return False
        return True

    def _hits(self, request: Request, computing: set[bytes]) -> int | None:
        """Its pages that are cached. None if the next is being computed: it keeps its place, and takes that too."""
        keys = self.pool.wanted_keys(request)
        hits = self.pool.match(request, keys)
        return None if hits < len(keys) and keys[hits].digest in computing else hits

    def _admit(
        self,
        request: Request,
        hits: int,
        budget: int,
        computing: set[bytes],
        make_room: Callable[[], Request | None] = lambda: None,
    ) -> ScheduledRequest | None:
        if not (rows := self._rows(request, hits * self.pool.page_size, budget)):
            return None
        while not (self._free_slots and self.pool.admit(request, hits, rows.end)):
            if not make_room():
                return None
        own = self._callers[request.caller]
        del self.waiting[request.id], own.waiting[request.id]
        self.running[request.id] = own.running[request.id] = request
        request.slot = self._free_slots.pop()
        if request.cached_tokens is None:
            request.cached_tokens = rows.start
        computing |= _pages_to_come([request])
        return rows

    def _release(self, request: Request) -> None:
        own = self._callers[request.caller]
        if own.waiting.pop(request.id, None):
            del self.waiting[request.id]
        elif own.running.pop(request.id, None):
            del self.running[request.id]
            self._free_slots.append(request.slot)
            self.pool.release(request)


def _with_partner(request: Request) -> tuple[Request, ...]:
    return (request, request.partner) if request.partner else (request,)


def _pages_to_come(requests: Iterable[Request]) -> set[bytes]:
    return {key.digest for request in requests for key in request.keys[request.num_cached_pages :]}


def _without_half_pairs(scheduled: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """One of a pair waits for the other. They are neighbours in line, so the oldest pair always runs."""
    present = {None, *(rows.request for rows in scheduled)}
    return [rows for rows in scheduled if rows.request.partner in present]
