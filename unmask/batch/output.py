"""The output file, which is also the record of what is done: a row is done if its line is there, whole."""

import base64
import datetime
import fcntl
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from unmask.batch.columns import SETTINGS
from unmask.errors import ParameterError

SYNC_SECONDS = 2.0  # the most work that a power cut loses
# No line has a key with a setting's name, unless an older unmask, which lacked that setting, copied the column.
_NEVER_COPIED = SETTINGS.keys() - {"logprobs", "prompt_logprobs"}


@dataclass(frozen=True, slots=True)
class Result:
    row: int
    line: bytes
    error: str | None = None  # with the input's line number
    tokens: int = 0
    forwards: int = 0


def to_line(fields: dict[str, Any]) -> bytes:
    """Strict JSON on one line. Unicode's other line breaks are escaped, since some readers split at them."""
    try:
        text = json.dumps(fields, ensure_ascii=False, allow_nan=False, default=_as_text)
    except (ValueError, TypeError):
        text = json.dumps(_for_json(fields), ensure_ascii=False, default=_as_text)
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate turns into its JSON escape


def _for_json(value: Any) -> Any:
    """NaN and the infinities become null. The keys of a Parquet map, which may be of any type, become text."""
    if isinstance(value, dict):
        return {_as_text(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def scratch_of(path: Path) -> Path:
    return path.with_name(path.name + ".tmp")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place once it is complete and on disk."""
    scratch = scratch_of(path)
    try:
        with scratch.open("wb") as file:
            if path.exists():
                shutil.copymode(path, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class Output:
    """Holds the file's lock, which the system drops when the process ends in any way."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed = 0  # rows with an error, those of earlier runs included
        self._file = path.open("ab", buffering=0)
        self._synced = time.monotonic()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ParameterError("output", f"another run is writing {path}; wait for it, or stop it") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    @property
    def is_empty(self) -> bool:
        return not self.path.stat().st_size

    def resume(self, rows: int) -> None:
        """Finds the rows that are done, and drops a torn last line."""
        self._starts = np.full(rows + 1, -1)  # by row number: where its line starts
        self._end = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip() or not line.endswith(b"\n"):
                    fields = _read_line(line)
                    if (row := fields.get("row")) is None and not file.peek(1):
                        break
                    if row is None or not 1 <= row <= rows or self.has(row):
                        raise ParameterError(
                            "output",
                            f"line {number} of {self.path} is damaged, repeated or from another job; "
                            "delete that line and run the command again",
                        )
                    for name in sorted(name for name in fields.keys() & _NEVER_COPIED if fields[name] is not None):
                        raise ParameterError(
                            "output",
                            f"an older unmask wrote line {number} of {self.path} and only copied the column {name!r}, "
                            "which now sets a decoding parameter; delete the lines that have it, to have them redone",
                        )
                    self._starts[row] = self._end
                    self.failed += fields.get("error") is not None
                self._end += len(line)
        self._file.truncate(self._end)

    @property
    def done(self) -> int:
        return int((self._starts >= 0).sum())

    def has(self, row: int) -> bool:
        return bool(self._starts[row] >= 0)

    def append(self, results: Sequence[Result]) -> None:
        data = b"".join(result.line for result in results)
        while data:
            data = data[self._file.write(data) :]  # a write may be partial when the disk fills up
        for result in results:
            self._starts[result.row] = self._end
            self._end += len(result.line)
            self.failed += result.error is not None
        if time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def sort(self) -> None:
        """Puts a complete output in input order. Holding lines back instead would lose them in a crash."""
        starts = self._starts[1:]
        if (np.diff(starts) < 0).any():
            with self.path.open("rb") as source, replacing(self.path) as target:
                for start in starts:
                    source.seek(start)
                    target.write(source.readline())


def _read_line(line: bytes) -> dict[str, Any]:
    """The line's fields, or none if it is torn or damaged."""
    try:
        fields = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) and type(fields.get("row")) is int else {}
