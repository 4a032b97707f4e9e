"""Append-only logs, and outputs that read from them on demand, so that a stream never copies its whole answer."""

from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING, Any


class TextLog:
    """A text that only grows. Appending and slicing cost only the pieces that they touch."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._starts = [0]  # of each piece, and then the text's length
        self.length = 0

    def append(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self.length += len(piece)
            self._starts.append(self.length)

    def __getitem__(self, part: slice) -> str:
        if self._pieces and part.start == self._starts[-2] and part.stop == self.length:  # a reader that keeps up
            return self._pieces[-1]
        start, stop, _ = part.indices(self.length)
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        return "".join(self._pieces[first:last])[start - self._starts[first] : stop - self._starts[first]]


Log = TextLog | list[Any]


class Snapshot:
    """The base of a dataclass with slots, some of whose fields can be left unset until they are first read."""

    __slots__ = ("_logs",)
    _logs: dict[str, tuple[Log, int]]  # by field: its log, and that log's length when the snapshot was taken

    if not TYPE_CHECKING:  # a type checker would take it to allow any attribute

        def __getattr__(self, name: str) -> Any:
            if name == "_logs" or name not in getattr(self, "_logs", ()):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            log, length = self._logs[name]
            setattr(self, name, value := log[:length])
            return value

    def __getstate__(self) -> Any:
        """Copies and pickles get the fields' values, without the logs."""
        state: Any = super().__getstate__()
        state[1].pop("_logs", None)
        return state


def defer(snapshot: Snapshot, logs: dict[str, tuple[Log, int]]) -> None:
    """Makes each of these fields read as its log does up to the given length."""
    snapshot._logs = logs
    for name in logs:
        delattr(snapshot, name)


def tail(snapshot: Snapshot, name: str, start: int) -> Any:
    """A field from `start` on, at the cost of that part alone. A field that is None gives an empty string."""
    log, length = _source(snapshot, name)
    return log[start:length]


def length_of(snapshot: Snapshot, name: str) -> int:
    return _source(snapshot, name)[1]


def _source(snapshot: Snapshot, name: str) -> tuple[Any, int]:
    """Where a field's value lies, and its length."""
    if hasattr(snapshot, "_logs") and name in snapshot._logs:
        return snapshot._logs[name]
    value = getattr(snapshot, name) or ""
    return value, len(value)
