"""Measures the time that an answer's grammar takes on the engine's thread."""

import threading
from dataclasses import dataclass
from time import perf_counter, thread_time

# To ask for the CPU time is a system call, which takes longer than most calls of a parser. So it is asked for at most
# once in this long, and a shorter call is taken to have had the CPU throughout.
SHORT_SECONDS = 0.001


class _Reading(threading.local):
    """When this thread last asked for its CPU time, and what that was."""

    clock = cpu = 0.0


_last = _Reading()


@dataclass(slots=True)
class Meter:
    """The time that is not charged to the answer's caller yet."""

    seconds: float = 0.0  # of CPU, which a busy machine does not stretch
    elapsed: float = 0.0  # on the clock

    def start(self) -> float:
        """The time to give to `stop`. No other meter may start in between."""
        now = perf_counter()
        if now - _last.clock > SHORT_SECONDS:
            _last.clock, _last.cpu = now, thread_time()
        return now

    def stop(self, started: float) -> float:
        """Adds the time since `start`, and returns the CPU's part of it."""
        seconds = elapsed = perf_counter() - started
        if elapsed > SHORT_SECONDS:
            seconds = min(elapsed, thread_time() - _last.cpu)
        self.seconds += seconds
        self.elapsed += elapsed
        return seconds
