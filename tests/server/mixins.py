"""Sampler mixins with which a test chooses what the model writes, and when the engine steps."""

import threading
import time
from pathlib import Path

from unmask.sampler.sampler import SamplerMixin

PATIENCE = 120  # seconds; only a failing test waits this long


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


class Gate:
    """Holds the engine inside a step."""

    def __init__(self):
        self._changed = threading.Condition()
        self._passes = 0
        self.arrivals = 0

    def arrive(self):
        with self._changed:
            self.arrivals += 1
            self._changed.wait_for(lambda: self.arrivals <= self._passes, PATIENCE)

    def allow(self, steps=10**9):
        with self._changed:
            self._passes += steps
            self._changed.notify_all()


GATES = {}


class Puppet(SamplerMixin):
    """Obeys `extra_args`: "script" (token ids from position "start"), "gate", "wait_for" (a file) and "fail"."""

    def postprocess(self, batch, output):
        super().postprocess(batch, output)
        orders = [params.extra_args or {} for params in batch.params]
        for name in {order["gate"] for order in orders if "gate" in order}:
            GATES[name].arrive()
        for number, order in enumerate(orders):
            if "wait_for" in order:
                until(Path(order["wait_for"]).exists)
            if "fail" in order:
                raise RuntimeError("told to fail")
            if script := order.get("script"):
                for i in range(*batch.starts[number : number + 2]):
                    output.tokens[i] = script[min(batch.positions[i] - order["start"], len(script) - 1)]
