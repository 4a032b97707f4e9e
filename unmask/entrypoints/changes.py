"""Makes changes to an engine, such as new weights, at a moment when no request would see both sides of them."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from unmask.engine.engine import Engine
from unmask.errors import EngineDeadError


class PendingChanges:
    """A change waits for the requests that came before it, and those that come after it wait for the change.

    Work of several rounds, such as a score, has no request in the engine between two rounds. It takes a *hold*, which a
    change waits for too. Only the engine's thread uses this.
    """

    def __init__(self) -> None:
        self._next: tuple[Callable[[], Any], Future[Any]] | None = None
        self._postponed: list[Callable[[], object]] = []  # all that came after it, later changes included
        self.holds: set[object] = set()

    def add(self, change: Callable[[], Any], result: Future[Any]) -> None:
        def make_next() -> None:
            self._next = change, result

        self.start(make_next)

    def start(self, command: Callable[[], object], hold: object = None) -> None:
        """Runs a command that starts work: now if it is part of a hold, and otherwise after the pending changes."""
        if self._next and hold not in self.holds:
            self._postponed.append(partial(self.start, command, hold))
        else:
            command()

    def end(self, command: Callable[[], object]) -> None:
        """Runs a command that ends work. The work's start may have been postponed, so it runs after that too."""
        command()
        if self._next:
            self._postponed.append(partial(self.end, command))

    def make_if_idle(self, engine: Engine) -> bool:
        """Makes the pending changes if nothing stands in their way, and says whether it has made any."""
        made = False
        while self._next and not (engine.has_work or self.holds):
            self._settle(*self._next)
            made = True
        return made

    def fail(self, reason: str | None) -> None:
        def refuse() -> None:
            raise EngineDeadError(reason)

        while self._next:
            self._settle(refuse, self._next[1])

    def _settle(self, change: Callable[[], Any], result: Future[Any]) -> None:
        self._next = None
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(change())
            except Exception as error:  # noqa: BLE001 - its caller raises it
                result.set_exception(error)
        postponed, self._postponed = self._postponed, []
        for command in postponed:
            command()
