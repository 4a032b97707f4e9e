"""Compilations that run side by side, with stand-ins for the compiler and the driver."""

import ast
import gc
import time
from types import SimpleNamespace

import pytest

triton = pytest.importorskip("triton")

from triton.runtime._async_compile import active_mode  # noqa: E402

from unmask.kernels.triton import compiling  # noqa: E402

SOURCE = "x = " + "[1, 2, " * 40 + "]" * 40


class Garbage:
    """Only the collector frees it, and other threads run meanwhile."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0002)


def test_threads_can_parse_at_once(monkeypatch):
    """Up to Python 3.11.7, a parse fails if the collector lets another thread parse in the middle of it."""
    driver = SimpleNamespace(get_current_target=lambda: None, launcher_cls=lambda *_: None)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(compiling.os, "sched_getaffinity", lambda _: range(4))
    trees = []

    def compile():
        for _ in range(10):
            Garbage()
            trees.append(ast.parse("\n".join([SOURCE] * 8)))
        return SimpleNamespace(src=None, metadata=None)

    kernel = SimpleNamespace(__name__="kernel", warmup=lambda grid: active_mode.get().executor.submit(compile))
    with compiling.compiling_in_parallel() as start:
        for _ in range(8):
            start(kernel)
    assert len(trees) == 80
    assert gc.isenabled()
