"""Chooses each step's windows, under budgets for rows, requests and pages."""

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

    def add(self, request: Request) -> None:
        self.waiting[request.id] = request

    def remove(self, request: Request) -> None:
        """Ends a request in any phase."""
        self.waiting.pop(request.id, None)
        self.running.pop(request.id, None)
        self.pool.release(request)

    def schedule(self) -> list[ScheduledRequest]:
        windows = []
        budget, page_size = self.max_rows, self.pool.page_size
        everyone_runs = True
        for request in list(self.running.values()):
            window = (
                self._window(request, request.num_computed_tokens, budget) if request.pages else None
            )  # no pages: just preempted
            if window and (len(request.plan.tokens) <= len(request.pages) * page_size or self._make_room(request)):
                windows.append(window)
                budget -= window.end - window.start
            else:
                everyone_runs = False
        if everyone_runs and self.waiting:
            self._admit(windows, budget)
        return windows

    def complete(self, window: ScheduledRequest) -> None:
        """Records that a window ran. Call it before the plan changes."""
        request = window.request
        request.prefilled |= window.whole
        if request.num_computed_tokens < request.plan.frozen:
            request.num_computed_tokens = min(window.end, request.plan.frozen)
            self.pool.publish(request)

    def _window(self, request: Request, start: int, budget: int) -> ScheduledRequest | None:
        plan = request.plan
        end = len(plan.tokens)
        if end - start <= budget:
            return ScheduledRequest(request, start, end, True)
        if request.prefilled and end - start <= self.max_rows:
            return None  # cutting it would spend a forward on storing a block alone
        cut = plan.layout.cut(min(start + budget, plan.needed))
        return ScheduledRequest(request, start, cut, False) if cut > start else None

    def _make_room(self, request: Request) -> bool:
        """Preempts the newest requests until this one has its pages, or is itself the newest."""
        while not self.pool.grow(request):
            _, newest = self.running.popitem()
            self.pool.release(newest)
            newest.prefilled = False
            newest.preemptions += 1
            self.preemptions += 1
            self.waiting[newest.id] = newest
            self.waiting.move_to_end(newest.id, last=False)
            if newest is request:
                return False
        return True

    def _admit(self, windows: list[ScheduledRequest], budget: int) -> None:
        computing = {key.digest for w in windows for key in w.request.keys[w.request.num_cached_pages :]}
        for request in list(islice(self.waiting.values(), self.max_requests - len(self.running))):
            keys = self.pool.reusable(request)
            hits = self.pool.match(keys)
            if len(hits) < len(keys) and keys[len(hits)].digest in computing:
                continue  # it keeps its place, and takes the hit when that page is final
            window = self._window(request, len(hits) * self.pool.page_size, budget)
            if not window or not self.pool.admit(request, hits):
                return
            self.running[request.id] = self.waiting.pop(request.id)
            if request.cached_tokens is None:
                request.cached_tokens = window.start
            computing.update(key.digest for key in keys[len(hits) :])
            windows.append(window)
            budget -= window.end - window.start
