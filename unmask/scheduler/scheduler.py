"""Chooses the rows of each step, under budgets for rows, requests and pages."""

from collections import OrderedDict
from itertools import islice

from unmask.scheduler.block_manager import BlockManager
from unmask.scheduler.request import Request, ScheduledRequest


class Scheduler:
    """First come, first served. The caller refuses requests that could never fit, so the oldest always advances."""

    def __init__(self, pool: BlockManager, max_requests: int, max_rows: int) -> None:
        self.pool = pool
        self.max_requests = max_requests
        self.max_rows = max_rows
        self.waiting: OrderedDict[str, Request] = OrderedDict()
        self.running: dict[str, Request] = {}  # oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(max_requests)))
        self._paired: set[Request] = set()

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request
        if request.partner:
            self.waiting[request.partner.id] = request.partner
            self._paired.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request in any phase."""
        self._release(request)
        if request.partner:
            self._release(request.partner)
            self._paired.discard(request)

    def schedule(self) -> list[ScheduledRequest]:
        scheduled = []
        budget, page_size, slides = self.max_rows, self.pool.page_size, self.pool.window
        everyone_runs = True
        for request in list(self.running.values()):
            held = len(request.pages) * page_size  # 0 if an older request has just preempted it
            plan, computed = request.plan, request.num_computed_tokens
            start = computed if computed < plan.window_start else plan.window_start  # `min` is slower
            rows = self._rows(request, start, budget) if held else None
            if rows and ((len(plan.tokens) <= held and not slides) or self._make_room(request, rows.end)):
                scheduled.append(rows)
                budget -= rows.end - rows.start
            else:
                everyone_runs = False
        if everyone_runs and self.waiting:
            self._admit(scheduled, budget)
        return _without_half_pairs(scheduled) if self._paired else scheduled

    def complete(self, rows: ScheduledRequest) -> None:
        """Records that the rows have been launched. Call it before the plan changes."""
        request, plan = rows.request, rows.request.plan
        request.prefilled |= rows.whole
        if request.num_computed_tokens != plan.shareable or plan.reusable:
            held = max(request.num_computed_tokens, rows.end)
            request.num_computed_tokens = min(held, max(plan.shareable, plan.reusable))
            self.pool.publish(request, min(held, plan.shareable))

    def preempt(self) -> Request:
        """Takes the newest running request's pages, and puts it first in the queue."""
        request = next(reversed(self.running.values()))
        self._release(request)
        request.plan.preempted()
        request.prefilled = False
        request.preemptions += 1
        self.preemptions += 1
        self.waiting[request.id] = request
        self.waiting.move_to_end(request.id, last=False)
        return request

    def _release(self, request: Request) -> None:
        self.waiting.pop(request.id, None)
        if self.running.pop(request.id, None):
            self._free_slots.append(request.slot)
            self.pool.release(request)

    def _rows(self, request: Request, start: int, budget: int) -> ScheduledRequest | None:
        plan = request.plan
        end = plan.window_end or len(plan.tokens)
        if end - start <= budget:
            return ScheduledRequest(request, start, end, True)
        if request.prefilled and end - start <= self.max_rows:
            return None  # cutting it would spend a forward on storing a block alone
        cut = plan.layout.cut(min(start + budget, plan.window_start))
        return ScheduledRequest(request, start, cut, False) if cut > start else None

    def _make_room(self, request: Request, end: int) -> bool:
        """Preempts the newest requests until this one has its pages, or is itself the newest."""
        while not (self.pool.grow(request) and self.pool.grow_sliding(request, end)):
            if self.preempt() is request:
                return False
        return True

    def _admit(self, scheduled: list[ScheduledRequest], budget: int) -> None:
        if not self._free_slots:
            return
        computing = {key.digest for rows in scheduled for key in rows.request.keys[rows.request.num_cached_pages :]}
        for request in list(islice(self.waiting.values(), len(self._free_slots))):
            keys = self.pool.wanted_keys(request)
            hits = self.pool.match(request, keys)
            if hits < len(keys) and keys[hits].digest in computing:
                continue  # it keeps its place, and takes the hit when that page is final
            rows = self._rows(request, hits * self.pool.page_size, budget)
            if not rows or not self.pool.admit(request, hits, rows.end):
                return
            self.running[request.id] = self.waiting.pop(request.id)
            request.slot = self._free_slots.pop()
            if request.cached_tokens is None:
                request.cached_tokens = rows.start
            computing.update(key.digest for key in keys[hits:])
            scheduled.append(rows)
            budget -= rows.end - rows.start


def _without_half_pairs(scheduled: list[ScheduledRequest]) -> list[ScheduledRequest]:
    """One of a pair waits for the other. They are neighbours in age, so the oldest pair always runs."""
    present = {None, *(rows.request for rows in scheduled)}
    return [rows for rows in scheduled if rows.request.partner in present]
