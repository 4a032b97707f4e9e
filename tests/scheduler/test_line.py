"""Callers take turns: none is shut out, whether rows, slots or pages are short, and whoever came first."""

import random
from functools import partial
from itertools import count, product

import pytest

from tests.support import assert_pages_add_up
from unmask.scheduler.layout import Layout, Span
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.request import Request, pair
from unmask.scheduler.scheduler import Scheduler

ROWS, SLOTS, PAGES, PAGE = 4096, 256, 1024, 16
IDS = count()


class Steps:
    """A prompt, and then a window that runs so many times. It claims room for one more token at each."""

    window_end, reusable, if_preempted, rows = None, 0, None, ()

    def __init__(self, prompt, window, steps):
        self.tokens = [next(IDS)] * (prompt + window)
        self.window_start = self.shareable = prompt
        self.layout = Layout(spans=(Span(prompt, prompt + window, prompt),))
        self.left = steps


class Load:
    def __init__(self, prefix_caching=True, window=0):
        sliding = (ROWS + max(window, ROWS)) // PAGE + 1 if window else 0
        self.scheduler = Scheduler(PageManager(PAGES, PAGE, prefix_caching, window, sliding), SLOTS, ROWS)
        self.ended = []

    def add(self, prompt, window, steps, answers=1, paired=False, caller=None):
        requests, caller = [], caller or object()
        for _ in range(answers):
            requests.append(Request(str(next(IDS)), Steps(prompt, window, steps), None, prompt + window + steps))
            if paired:
                pair(requests[-1], Steps(prompt, window, steps))
            self.scheduler.add(requests[-1], caller)
        return requests

    def step(self):
        scheduled = self.scheduler.schedule()
        assert 0 < sum(rows.end - rows.start for rows in scheduled) <= ROWS
        for rows in (rows for rows in scheduled if not rows.request.follows):
            self.scheduler.complete(rows)
            rows.request.plan.left -= rows.whole
            if not rows.request.plan.left:
                self.scheduler.remove(rows.request)
                self.ended.append(rows.request)

    def forwards_until_done(self, requests, most, before_each=lambda: None):
        for forwards in range(1, most + 1):
            before_each()
            self.step()
            if not any(request.plan.left for request in requests):
                assert_pages_add_up(self.scheduler)
                return forwards
        return most + 1


HEAVY = [
    (0, ROWS, 10**6),  # all rows
    (0, ROWS, 100),
    (16, 512, 10**6, 300),  # all rows, in many answers
    (0, 2000, 8, 300),
    (0, ROWS // 2, 10**6, 16, True),  # and in pairs
    (4, 1, 10**6, 300),  # all slots
    (0, 4, 10**6, 256, True),
    (PAGES * PAGE - 1, 1, 10**6),  # all pages
    (1023, 1, 10**6, 300),
    (PAGES * PAGE - 1, 1, 20, 16),
]
SMALL = (8, 16, 16)
SHORT = {
    "four answers": (*SMALL, 4),
    "a pair": (0, 24, 16, 1, True),
    "a long prompt": (6000, 16, 16),
    "the widest window": (0, ROWS, 16),
}


@pytest.mark.parametrize("short", SHORT)
def test_sixteen_steps_take_at_most_fifty_forwards_beside_any_caller(short):
    for heavy, head_start in product(HEAVY, (0, 30)):
        load = Load()
        load.add(*heavy)
        for _ in range(head_start):
            load.step()
        assert load.forwards_until_done(load.add(*SHORT[short]), 50) <= 50, heavy


@pytest.mark.parametrize("window", [0, 8192])
def test_so_do_small_requests_one_after_another_beside_all_those_callers_at_once(window):
    for oldest in range(len(HEAVY)):
        load = Load(window=window)
        for heavy in HEAVY[oldest:] + HEAVY[:oldest]:
            load.add(*heavy)
        for _ in range(4):
            assert load.forwards_until_done(load.add(8, 16, 20), 50) <= 50  # 16 tokens, and forwards that store blocks


def test_a_stream_of_short_callers_does_not_stop_a_heavy_one():
    for heavy in ((0, ROWS, 200), (0, ROWS // 2, 200, 1, True), (PAGES * PAGE - 1, 1, 200)):
        load = Load(prefix_caching=False)
        assert load.forwards_until_done(load.add(*heavy), 500, partial(load.add, *SMALL)) <= 500, heavy


def test_a_longer_request_is_not_kept_behind_a_caller_that_takes_all_rows_or_has_many_answers():
    for heavy in ((0, ROWS, 10**6), (4, 1, 10**6, 300), (1023, 1, 10**6, 300)):
        load = Load()
        load.add(*heavy)
        load.step()
        assert load.forwards_until_done(load.add(500, 4, 200), 500) <= 500, heavy


def test_a_long_prompt_leaves_rows_for_the_answers_that_are_running():
    load = Load()
    (running,) = load.add(500, 4, 1000)
    load.step()
    assert load.forwards_until_done(load.add(3 * ROWS, 4, 1), 4) == 4
    assert running.plan.left == 1000 - 5


def test_the_requests_of_one_caller_run_in_order():
    load = Load()
    requests = [*load.add(0, ROWS, 30, caller="job"), *load.add(*SMALL, caller="job")]
    assert load.forwards_until_done(requests, 46) == 46
    assert load.ended == requests


def test_long_requests_that_do_not_all_fit_end_in_order_and_are_not_preempted():
    load, rng = Load(), random.Random(0)
    requests = [request for _ in range(100) for request in load.add(rng.randrange(200, 900), 4, 200)]
    assert load.forwards_until_done(requests, 1000) <= 1000
    assert (load.ended, load.scheduler.preemptions) == (requests, 0)


def test_any_mix_of_callers_ends_with_all_pages_free():
    for seed in range(3):
        load, rng = Load(seed % 2 == 0, window=seed * 512), random.Random(seed)
        requests = []
        for _ in range(40):
            paired = rng.random() < 0.3
            window = rng.choice([1, 32, 700, ROWS // 2 if paired else ROWS])
            prompt = 0 if paired else rng.choice([0, 50, 3000, PAGES * PAGE - window])
            requests += load.add(prompt, window, rng.choice([1, 5, 30, 200]), rng.choice([1, 1, 3]), paired)
            load.step()
            assert_pages_add_up(load.scheduler)
        assert load.forwards_until_done(requests, 6000) <= 6000
        assert load.scheduler.pool.usage == 0 and load.scheduler.preemptions
