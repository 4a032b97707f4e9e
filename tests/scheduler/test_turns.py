"""Callers take turns: none is shut out, whether rows, slots or pages are short, and whoever came first."""

import random
from itertools import count

import pytest

from tests.support import assert_pages_add_up
from unmask.scheduler.block_manager import BlockManager
from unmask.scheduler.layout import Layout, Span
from unmask.scheduler.request import Request, pair
from unmask.scheduler.scheduler import Scheduler

ROWS, SLOTS, PAGES, PAGE = 4096, 256, 1024, 16
IDS = count()


class Steps:
    """A prompt, and then a window that runs so many times."""

    window_end, reusable = None, 0

    def __init__(self, prompt, window, steps):
        self.tokens = [next(IDS)] * (prompt + window)
        self.window_start = self.shareable = prompt
        self.layout = Layout(spans=(Span(prompt, prompt + window, prompt),))
        self.left = steps

    def preempted(self):
        pass


class Load:
    def __init__(self, prefix_caching=True, window=0):
        sliding = (ROWS + max(window, ROWS)) // PAGE + 1 if window else 0
        self.scheduler = Scheduler(BlockManager(PAGES, PAGE, prefix_caching, window, sliding), SLOTS, ROWS)
        self.ended = []

    def add(self, prompt, window, steps, answers=1, paired=False, caller=None):
        requests, caller = [], caller or object()
        for _ in range(answers):
            requests.append(Request(str(next(IDS)), Steps(prompt, window, steps)))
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


HEAVY = {
    "all rows": (0, ROWS, 10**6),
    "all rows, in many answers": (16, 512, 10**6, 300),
    "all rows, in many brief answers": (0, 2000, 8, 300),
    "a quarter of the rows": (0, ROWS // 4, 10**6),
    "a few rows": (0, 200, 10**6),
    "all rows, in pairs": (0, ROWS // 2, 10**6, 16, True),
    "all slots": (4, 1, 10**6, 300),
    "all slots, in pairs": (0, 4, 10**6, 256, True),
    "all pages": (PAGES * PAGE - 1, 1, 10**6),
    "all pages, in many answers": (1023, 1, 10**6, 300),
    "all pages, for each answer": (PAGES * PAGE - 1, 1, 20, 16),
}
SHORT = {
    "small": (8, 16, 16),
    "two answers": (8, 16, 16, 2),
    "a pair": (0, 24, 16, 1, True),
    "a long prompt": (6000, 16, 16),
    "a wide window": (0, 3000, 16),
    "the widest window": (0, ROWS, 16),
}


@pytest.mark.parametrize("short", SHORT)
@pytest.mark.parametrize("heavy", HEAVY)
def test_sixteen_steps_take_at_most_fifty_forwards_beside_any_caller(heavy, short):
    for head_start in (0, 3, 40):
        load = Load()
        load.add(*HEAVY[heavy])
        for _ in range(head_start):
            load.step()
        assert load.forwards_until_done(load.add(*SHORT[short]), 50) <= 50


@pytest.mark.parametrize("window", [0, 8192])
@pytest.mark.parametrize("heavy", HEAVY)
def test_nor_do_several_such_callers_or_a_sliding_pool_shut_one_out(heavy, window):
    load = Load(window=window)
    for _ in range(8):
        load.add(*HEAVY[heavy])
    for _ in range(3):
        assert load.forwards_until_done(load.add(8, 16, 20), 50) <= 50  # 16 tokens, and forwards that store blocks


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("heavy", [(0, ROWS, 40), (0, ROWS // 2, 40, 1, True), (PAGES * PAGE - 1, 1, 40)])
def test_a_stream_of_short_callers_does_not_stop_a_heavy_one(heavy, prefix_caching):
    load = Load(prefix_caching)
    load.add(*SHORT["small"])
    assert load.forwards_until_done(load.add(*heavy), 400, lambda: load.add(*SHORT["small"])) <= 400


def test_the_requests_of_one_caller_run_in_order():
    load = Load()
    requests = [*load.add(0, ROWS, 30, caller="job"), *load.add(*SHORT["small"], caller="job")]
    assert load.forwards_until_done(requests, 46) == 46
    assert load.ended == requests


def test_ordinary_callers_that_outnumber_the_slots_start_in_order_and_are_not_preempted():
    load, rng = Load(), random.Random(0)
    requests = [request for _ in range(600) for request in load.add(rng.randrange(1, 40), 4, 20)]
    assert load.forwards_until_done(requests, 70) <= 70
    assert load.scheduler.preemptions == 0
    assert max(abs(requests.index(request) - place) for place, request in enumerate(load.ended)) < 64


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_callers_ends_with_all_pages_free(seed):
    load, rng = Load(seed % 2 == 0, window=seed % 3 * 512), random.Random(seed)
    requests = []
    for _ in range(40):
        paired = rng.random() < 0.3
        window = rng.choice([1, 32, 700, ROWS // 2 if paired else ROWS])
        prompt = 0 if paired else rng.choice([0, 50, 3000, PAGES * PAGE - window])
        requests += load.add(prompt, window, rng.choice([1, 5, 30]), rng.choice([1, 1, 3]), paired)
        load.step()
        assert_pages_add_up(load.scheduler)
    assert load.forwards_until_done(requests, 3000) <= 3000
    assert load.scheduler.pool.usage == 0 and load.scheduler.preemptions
