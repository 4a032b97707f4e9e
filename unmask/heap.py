"""Keeps Python's garbage collector from stalling generation.

A full collection walks every object of torch and transformers, which takes as long as dozens of steps on a GPU.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from time import monotonic

import psutil

NEVER = 2**31 - 1  # as a threshold
FROZEN_BY_PYTHON = 10_000  # Python 3.12 starts with a few hundred frozen objects. More than this are the program's.
GROWTH_BYTES = 256 * 2**20
LOOK_SECONDS = 1.0  # between two looks at the memory


class _Shared:
    """A change to the whole process, which the first user makes and the last one takes back."""

    def __init__(self, change: Callable[[ExitStack], None]) -> None:
        self._change, self._undo, self._users, self._lock = change, ExitStack(), 0, RLock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._change(self._undo)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@_Shared
def full_collections_postponed(undo: ExitStack) -> None:
    """While an engine has requests: only young objects are collected, and the collector catches up afterwards."""
    young, middle, old = gc.get_threshold()
    undo.callback(lambda: gc.set_threshold(*gc.get_threshold()[:2], old))  # The program may have set the others anew.
    gc.set_threshold(young, middle, NEVER)


@_Shared
def frozen_heap(undo: ExitStack) -> None:
    """For a front end that owns its process: collections skip the objects that exist now, so catching up is quick.

    Those objects are never collected meanwhile, which in a user's program could keep a dropped model in memory.
    A program that freezes its heap itself is left alone, since unfreezing would undo that too.
    """
    if gc.get_freeze_count() < FROZEN_BY_PYTHON:
        undo.callback(gc.unfreeze)
        gc.freeze()


@_Shared
def no_collection(undo: ExitStack) -> None:
    """For work that a collection would break: the collector runs only when it is called."""
    if gc.isenabled():
        undo.callback(gc.enable)
        gc.disable()


class GarbageLimit:
    """Bounds the garbage of a front end that may never be idle, or that runs the user's own code between its steps.

    Finished requests leave none, but errors and users' code can.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._next_look, self._least = 0.0, self._process.memory_info().rss

    def check(self) -> None:
        """Collects if the process has grown by `GROWTH_BYTES` since the last time."""
        if (now := monotonic()) >= self._next_look:
            self._next_look, used = now + LOOK_SECONDS, self._process.memory_info().rss
            self._least = min(self._least, used)
            if used > self._least + GROWTH_BYTES:
                gc.collect()
                self._least = self._process.memory_info().rss
