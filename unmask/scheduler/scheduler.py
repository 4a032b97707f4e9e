"""Chooses the rows of each step, under budgets for rows, requests and pages."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from itertools import islice

from unmask.scheduler.fairness import Line
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.request import Request, ScheduledRequest


class Scheduler:
    """Walks one line of requests. Each takes rows while some are left, and takes pages from the end of the line.

    One caller's requests stand in the order of their arrival, and `Line` orders those of several. Requests that could
    never fit have been refused, so the first in line always runs.
    """

    def __init__(self, pool: PageManager, max_requests: int, max_rows: int) -> None:
        self.pool = pool
        self.max_requests = max_requests
        self.max_rows = max_rows
        self.waiting: OrderedDict[str, Request] = OrderedDict()
        self.running: dict[str, Request] = {}  # in the order of their admission
        self.preemptions = 0
        self._free_slots = list(reversed(range(max_requests)))
        self._paired: set[Request] = set()
        self._line = Line(max_rows)

    def add(self, request: Request, caller: Hashable = None) -> None:
        for each in _with_partner(request):
            each.caller = caller
            self.waiting[each.id] = each
        if request.partner:
            self._paired.add(request)
        self._line.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request in any phase. Nothing happens if it has already ended."""
        if request in (self.running.get(request.id), self.waiting.get(request.id)):
            for each in _with_partner(request):
                self._release(each)
            self._paired.discard(request)
            self._line.remove(request)
            request.partner = None  # Otherwise only the garbage collector could free the pair.

    def schedule(self) -> list[ScheduledRequest]:
        if len(self._line.callers) <= 1:
            waiting = islice(self.waiting.values(), len(self._free_slots))
            return self._fill([*self.running.values(), *waiting], deque(self.running.values()))[0]
        line = self._line.order()
        running = [request for request in line if request.pages] if self.waiting else line
        scheduled, without_rows = self._fill(line, deque(running))
        self._line.record(scheduled, without_rows)
        return scheduled

    def complete(self, rows: ScheduledRequest) -> None:
        """Records that the rows have been launched: which of their KV is kept, and which pages can now be shared."""
        request, plan = rows.request, rows.plan
        if request.num_computed_tokens != plan.shareable or plan.reusable:
            held = max(request.num_computed_tokens, rows.end)
            request.num_computed_tokens = min(held, max(plan.shareable, plan.reusable))
            self.pool.publish(request, min(held, plan.shareable))
        if rows.whole:
            request.has_run_window = True
            if request.num_computed_tokens >= plan.window_start:
                request.repeat = ScheduledRequest(request, plan, plan.window_start, rows.end, True, True)
            if request.postponed:
                request.plan = request.postponed.pop()

    def preempt(self, request: Request) -> Request:
        """Takes a running request's pages, and puts it first in the queue."""
        self._release(request)
        while earlier := request.plan.if_preempted:
            request.postponed.append(request.plan)
            request.plan = earlier
        request.has_run_window = False
        request.preemptions += 1
        self.preemptions += 1
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        return request

    def _fill(self, line: list[Request], behind: deque[Request]) -> tuple[list[ScheduledRequest], list[Request]]:
        """Fills a step from the front of the line. Also returns the requests for which too few rows were left.

        `behind` holds the running requests that the walk has yet to reach. Once a request is left out, no waiting one
        behind it is admitted.
        """
        scheduled, without_rows = [], []
        computing: set[bytes] = set()  # the pages that the scheduled requests will add to the prefix cache
        budget, admitting = self.max_rows, len(behind) < len(line)
        page_size, slides = self.pool.page_size, self.pool.window
        for request in line:
            if (rows := request.repeat) and rows.plan is request.plan and rows.count <= budget:
                behind.popleft()  # Most steps run the same window again, on the pages that the request has.
                scheduled.append(rows)
                budget -= rows.count
                continue
            if request.pages:
                behind.popleft()
                plan, computed = request.plan, request.num_computed_tokens
                start = computed if computed < plan.window_start else plan.window_start  # `min` is slower
                rows = self._rows(request, start, budget, behind)
                has_pages = len(plan.tokens) <= len(request.pages) * page_size and not slides
                runs = rows and (has_pages or self._grow(rows, behind))
            elif not (admitting or behind):
                break
            elif admitting and (hits := self._hits(request, computing)) is not None:
                rows = self._rows(request, hits * page_size, budget, behind)
                runs = rows and self._admit(rows, hits, behind)
            else:
                continue
            if rows and runs:
                scheduled.append(rows)
                budget -= rows.count
                if admitting and len(request.keys) > request.num_cached_pages:
                    computing.update(key.digest for key in request.keys[request.num_cached_pages :])
            else:
                admitting = False
                without_rows += [] if rows else [request]
        return _without_half_pairs(scheduled) if self._paired else scheduled, without_rows

    def _rows(self, request: Request, start: int, budget: int, behind: deque[Request]) -> ScheduledRequest | None:
        """The rows from `start` that fit the budget: up to the window's end, or else a chunk of the prompt."""
        plan = request.plan
        end = plan.window_end or len(plan.tokens)
        if (len(plan.rows) or end - start) <= budget:
            return ScheduledRequest(request, plan, start, end, True)
        if request.has_run_window and end - start <= self.max_rows:
            return None  # cutting it would spend a forward on storing a block alone
        # So that a long prompt does not stall the answers behind it, it leaves them up to half of its rows if it can.
        spared = min(sum(_window_rows(other) for other in behind if other.has_run_window), budget // 2)
        for room in (budget - spared, budget):
            if (cut := plan.layout.cut(min(start + room, plan.window_start))) > start:
                return ScheduledRequest(request, plan, start, cut, False)
        return None

    def _grow(self, rows: ScheduledRequest, behind: deque[Request]) -> bool:
        """Gives a running request the pages for its rows. It preempts from the end of the line, and at last itself."""
        request, pool = rows.request, self.pool
        while not (pool.grow(request) and pool.grow_sliding(request, rows.end)):
            if self.preempt(behind.pop() if behind else request) is request:
                return False
        return True

    def _hits(self, request: Request, computing: set[bytes]) -> int | None:
        """How many of its pages are cached. None if another request is computing the next, which is worth the wait."""
        keys = self.pool.wanted_keys(request)
        hits = self.pool.match(request, keys)
        return None if hits < len(keys) and keys[hits].digest in computing else hits

    def _admit(self, rows: ScheduledRequest, hits: int, behind: deque[Request]) -> bool:
        """Gives a waiting request a slot and pages. It preempts from the end of the line, if that can free enough."""
        request, pool = rows.request, self.pool
        needed = pool.pages_for(len(request.plan.tokens)) - hits
        while not (self._free_slots and pool.admit(request, hits, rows.end)):
            yielding = [other for other in behind if self._line.may_preempt(request, other)]
            if not yielding or pool.available + sum(len(other.pages) for other in yielding) < needed:
                return False
            self.preempt(behind.pop())  # it is the last of those
        self.running[request.id] = self.waiting.pop(request.id)
        request.slot = self._free_slots.pop()
        if request.cached_tokens is None:
            request.cached_tokens = rows.start
        return True

    def _release(self, request: Request) -> None:
        if not self.waiting.pop(request.id, None):
            del self.running[request.id]
            self._free_slots.append(request.slot)
            request.repeat = None
            self.pool.release(request)


def _with_partner(request: Request) -> tuple[Request, ...]:
    return (request, request.partner) if request.partner else (request,)


def _window_rows(request: Request) -> int:
    plan = request.plan
    end = plan.window_end or len(plan.tokens)
    return len(plan.rows) or end - min(request.num_computed_tokens, plan.window_start)


def _without_half_pairs(scheduled: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """One of a pair waits for the other. They are neighbours in line, so a pair at its front always runs."""
    present = {None, *(rows.request for rows in scheduled)}
    return [rows for rows in scheduled if rows.request.partner in present]
