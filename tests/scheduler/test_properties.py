"""The scheduler under random arrivals, aborts and pools, against a model of what each KV slot holds."""

import random
from collections import Counter
from copy import copy

import pytest

from tests.support import assert_pages_add_up
from unmask.scheduler.layout import Layout, Span
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.request import Request
from unmask.scheduler.scheduler import Scheduler


class RandomPlan:
    """Denoises blocks with tokens from a tiny alphabet, so that different requests often have equal prefixes."""

    def __init__(self, rng):
        self.rng = rng
        block = rng.choice([1, 1, 2, 4, 6])
        self.tokens = [0] * rng.randint(1, 24) + rng.choices([0, 1], k=rng.randint(0, 6))
        spans = ()
        if block == 1 and len(self.tokens) > 8 and rng.random() < 0.4:
            spans = (Span(2, rng.choice([5, 8]), rng.choice([2, 4, 8]), content=rng.choice([b"", b"cat", b"dog"])),)
        self.layout = Layout(block, rng.choice([0, 0, block - 1]), spans)
        self.max_length = self.sees(len(self.tokens) + rng.randint(0, 14))
        self.window_end, self.reusable, self.if_preempted, self.rows = None, 0, None, ()
        self.open_block()

    def sees(self, position):
        """The end of what a position sees, by definition rather than by `Layout`'s arithmetic."""
        layout, end = self.layout, position + 1
        while (end + layout.offset) % layout.block:
            end += 1
        return max([end] + [span.end for span in layout.spans if span.start <= position < span.end])

    def open_block(self):
        self.first = len(self.tokens)
        self.shareable = self.window_start = self.layout.cut(self.first)
        self.tokens += [9] * (self.sees(self.first) - self.first)

    def advance(self):
        """Rewrites the draft, or finishes the block. Returns the next plan, or None at the end."""
        self.tokens[self.first :] = self.rng.choices([0, 0, 0, 1], k=len(self.tokens) - self.first)
        if self.rng.random() < 0.5:
            return self
        if len(self.tokens) == self.max_length:
            return None
        following = copy(self)
        following.open_block()
        return following


def kv(request, position):
    """All that a position's KV depends on."""
    plan = request.plan
    end = plan.sees(position)
    spans = [span for span in plan.layout.spans if span.start < end]
    return position, plan.tokens[:end], plan.layout.block, plan.layout.offset, spans, request.cache_salt


def first_seen(plan, position, window):
    """In a sliding layer."""
    anchor = min([position] + [span.max_anchor for span in plan.layout.spans if span.start <= position < span.end])
    return max(0, anchor - window + 1)


def simulate(seed, slides, callers):
    rng = random.Random(seed)
    page_size = rng.choice([1, 2, 3, 4, 8])
    max_rows, window = rng.choice([6, 7, 13, 200]), rng.choice([1, 3, 8]) * slides
    pages = -(-rng.choice([50, 60, 100, 400]) // page_size)
    least = -(-(max_rows + max(window, max_rows)) // page_size) + 1
    pool = PageManager(pages, page_size, rng.random() < 0.9, window, min(pages, least * rng.choice([1, 2])) * slides)
    scheduler = Scheduler(pool, rng.choice([1, 3, 16]), max_rows)
    plans = enumerate(RandomPlan(rng) for _ in range(14))
    arrivals = [Request(str(i), plan, rng.choice([None, None, None, "salt"]), plan.max_length) for i, plan in plans]
    live, memory, events = [], {}, Counter()

    def slot(request, position):
        return request.pages[position // page_size], position % page_size

    def sliding_slot(request, position):
        return "sliding", request.sliding_pages[position // page_size], position % page_size

    for _ in range(5000):
        while arrivals and rng.random() < 0.6:
            live.append(arrivals.pop())
            scheduler.add(live[-1], rng.randrange(callers))
        if live and rng.random() < 0.03:
            scheduler.remove(live.pop(rng.randrange(len(live))))
            events["aborts"] += 1
        scheduled = scheduler.schedule()
        assert_pages_add_up(scheduler)
        assert bool(scheduled) == bool(live), "work is waiting, and nothing runs"
        assert sum(rows.end - rows.start for rows in scheduled) <= scheduler.max_rows
        assert len({rows.request.id for rows in scheduled}) == len(scheduled)
        assert len(scheduler.running) <= scheduler.max_requests
        assert {*scheduler.running.values(), *scheduler.waiting.values()} == set(live)

        for rows in scheduled:
            request, start, end, whole = rows.request, rows.start, rows.end, rows.whole
            assert request.num_computed_tokens == start <= request.plan.window_start and start < end
            assert whole == (end == len(request.plan.tokens))
            assert request.plan.sees(end - 1) == end, "a row looks across the window's end"
            memory |= {slot(request, position): kv(request, position) for position in range(start, end)}
            memory |= {sliding_slot(request, p): kv(request, p) for p in range(start, end) if slides}
        for rows in scheduled:
            request = rows.request
            assert all(memory[slot(request, position)] == kv(request, position) for position in range(rows.end))
            if slides:
                first = min(first_seen(request.plan, position, window) for position in range(rows.start, rows.end))
                assert all(memory[sliding_slot(request, p)] == kv(request, p) for p in range(first, rows.end))
                assert request.first_sliding_page == first // page_size, "it holds a page that it cannot see"
            if not rows.repeated:
                scheduler.complete(rows)
            events["chunks"] += not rows.whole
            if rows.whole and (following := request.plan.advance()):
                request.plan = following
            elif rows.whole:
                scheduler.remove(request)
                live.remove(request)
                events["hits"] += request.cached_tokens > 0
        assert_pages_add_up(scheduler)
        if not live and not arrivals:
            assert pool.usage == 0
            return events + Counter(preemptions=scheduler.preemptions)
    raise AssertionError("the requests never finished")


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("callers", [1, 3, 100])
def test_every_row_reads_the_kv_that_it_would_have_computed_itself(callers, slides):
    events = sum((simulate(seed, slides, callers) for seed in range(callers, callers + 50)), Counter())
    assert min(events[kind] for kind in ("aborts", "chunks", "hits", "preemptions")) > 20
