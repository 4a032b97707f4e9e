"""A meter charges CPU time, and seldom asks the system for it."""

import pytest

from unmask.sampler.grammar import meter


def test_short_calls_count_by_the_clock_and_a_long_one_by_its_cpu_time(monkeypatch):
    clock, cpu, asked = [100.0], [7.0], []
    monkeypatch.setattr(meter, "_last", meter._Reading())
    monkeypatch.setattr(meter, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(meter, "thread_time", lambda: asked.append(None) or cpu[0])
    own = meter.Meter()

    def call(elapsed, seconds):
        started = own.start()
        clock[0], cpu[0] = clock[0] + elapsed, cpu[0] + seconds
        return own.stop(started)

    assert [call(1e-5, 1e-5) for _ in range(50)] == pytest.approx([1e-5] * 50) and len(asked) == 1
    clock[0], cpu[0] = clock[0] + 1, cpu[0] + 1  # The engine does other work.
    assert call(0.5, 0.1) == pytest.approx(0.1)
    assert (own.seconds, own.elapsed) == pytest.approx((0.1005, 0.5005))
