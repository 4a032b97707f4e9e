"""Makes changes to an engine, such as new weights, at a moment when no request would see both sides of them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from unmask.engine.engine import Engine
from unmask.errors import EngineDeadError


class PendingChanges:
    """A change waits for the requests that came before it, and those that come after it wait for the change.

    Work of several rounds, such as a score, has no request in the engine between two rounds. It takes a *hold*, which a
    change waits for too. Only the engine's thread uses this.
    """

    def __init__(self) -> None:
        self._changes: list[tuple[Callable[[], Any], Future[Any]]] = []
        self._postponed: list[Callable[[], object]] = []
        self._holds: set[object] = set()

    def add(self, change: Callable[[], Any], result: Future[Any]) -> None:
        self._changes.append((change, result))

    def start(self, command: Callable[[], object], hold: object = None) -> None:
        """Runs a command that starts work: now if it is part of a hold, and otherwise after the pending changes."""
        if self._changes and hold not in self._holds:
            self._postponed.append(command)
        else:
            command()

    def end(self, command: Callable[[], object]) -> None:
        """Runs a command that ends work. The work's start may have been postponed, so it runs after that too."""
        command()
        if self._changes:
            self._postponed.append(command)

    def take_hold(self, hold: object) -> None:
        self.start(lambda: self._holds.add(hold))

    def drop_hold(self, hold: object) -> None:
        self.end(lambda: self._holds.discard(hold))

    def make_if_idle(self, engine: Engine) -> bool:
        """Makes the pending changes if nothing stands in their way, and says whether it has made any."""
        if due := bool(self._changes) and not (engine.has_work or self._holds):
            self._settle(lambda change: change())
        return due

    def fail(self, reason: str | None) -> None:
        def refuse(_: object) -> None:
            raise EngineDeadError(reason)

        self._settle(refuse)

    def _settle(self, make: Callable[[Callable[[], Any]], Any]) -> None:
        while self._changes:
            change, result = self._changes.pop(0)
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(make(change))
                except Exception as error:  # noqa: BLE001 - its caller raises it
                    result.set_exception(error)
        postponed, self._postponed = self._postponed, []
        for command in postponed:
            command()
