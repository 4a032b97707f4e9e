"""The prefix cache's eviction, its check against collisions, and its cost."""

import sys
from types import SimpleNamespace

from tests.support import tiny_llm
from unmask import SamplingParams
from unmask.scheduler import page_manager as block_manager
from unmask.scheduler.layout import Layout
from unmask.scheduler.page_manager import PageManager
from unmask.scheduler.request import Request


def request(tokens):
    return Request(
        "id", SimpleNamespace(tokens=tokens, layout=Layout(), shareable=len(tokens), window_start=len(tokens))
    )


def hits(pool, tokens):
    own = request(tokens)
    return pool.match(own, pool.wanted_keys(own))


def serve(pool, tokens):
    own = request(tokens)
    own.keys = pool.wanted_keys(request(tokens))
    assert pool.admit(own, hits(pool, tokens), len(tokens))
    pool.publish(own, len(tokens))
    pool.release(own)


def test_the_least_recently_used_prefix_goes_first_and_from_its_tail():
    pool = PageManager(num_pages=4, page_size=2)
    for tokens in ([1, 1, 1, 1], [2, 2, 2, 2], [1, 1, 1, 1], [3, 3]):
        serve(pool, tokens)
    assert [hits(pool, [token] * 4) for token in (1, 2, 3)] == [2, 1, 1]


def test_a_hash_collision_is_not_a_hit(monkeypatch):
    monkeypatch.setattr(block_manager, "xxh3_128_digest", lambda content: b"always the same")
    pool = PageManager(num_pages=4, page_size=2)
    serve(pool, [1, 2])
    assert (hits(pool, [1, 2]), hits(pool, [3, 4])) == (1, 0)


def test_a_hit_needs_only_the_sliding_pages_within_its_window():
    pool, tokens = PageManager(num_pages=20, page_size=2, window=5, sliding_pages=8), list(range(16))
    serve(pool, tokens)
    assert [hits(pool, tokens[:length]) for length in (4, 10, 16)] == [2, 5, 8]
    serve(pool, [99] * 6)  # takes the three sliding pages that left the window first
    assert [hits(pool, tokens[:length]) for length in (4, 8, 10, 16)] == [0, 0, 5, 8]


def test_the_work_of_a_step_does_not_grow_with_the_context():
    """Counted in Python calls and lines, which unlike time are the same on every run."""

    def lines_run(context):
        engine = tiny_llm(max_model_len=4096).engine
        engine.add(
            engine.input_processor.prepare(
                [5] * context, SamplingParams(commit="static", max_tokens=64, ignore_eos=True)
            )
        )
        engine.step()
        events = []

        def trace(frame, event, arg):
            events.append(event)
            return trace if "unmask" in frame.f_code.co_filename and "kernels" not in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(40):
                engine.step()
        finally:
            sys.settrace(previous)
        return events.count("line")

    assert 1000 < lines_run(4000) <= 1.02 * lines_run(400)
