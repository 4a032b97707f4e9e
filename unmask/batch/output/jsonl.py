"""A file of JSON Lines that is also the record of what is done: a row is done if its line is there, whole."""

import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from unmask.batch.input.columns import Columns
from unmask.batch.input.files import digest
from unmask.batch.output.lines import Fingerprints, Result, error_of, id_hash, id_in, may_be_ours
from unmask.errors import ParameterError

SYNC_SECONDS = 2.0  # the most work that a power cut loses
_LINE_START = b'{"id":'


class Output:
    """An output file, locked against other runs. The system drops the lock however the process ends."""

    def __init__(self, path: Path, ids: Sequence[int], columns: Columns) -> None:
        self.path, self._ids = path, ids
        # Columns that set parameters are not copied. If a line has one, an older unmask wrote it and ignored the value.
        self._never_copied = columns.params - {"logprobs", "prompt_logprobs", "mode"}
        self._file = _locked(path)
        self._synced = time.monotonic()

    def close(self) -> None:
        with self._file, writing(self.path):
            os.fsync(self._file.fileno())

    @property
    def saved_rows(self) -> Path | None:
        """The file that has the rows of earlier runs, if there are any."""
        return self.path if os.fstat(self._file.fileno()).st_size else None

    @property
    def done(self) -> int:
        return int((self._starts >= 0).sum())

    @property
    def failed(self) -> int:
        return int(self._failed.sum())

    def has(self, row: int) -> bool:
        return bool(self._starts[row] >= 0)

    def read(self, fingerprints: Fingerprints | None) -> None:
        """Finds the rows that are done."""
        self._fingerprints = fingerprints
        self._starts = np.full(len(self._ids) + 1, -1)  # by row number: where its line starts
        self._failed = np.zeros(len(self._ids) + 1, bool)
        self._end, self._hash = 0, xxhash.xxh3_128()
        self.torn = 0  # bytes of a last line that a crash cut short
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if _is_torn(line) and not file.peek(1):
                    self.torn = len(line)
                    break
                if line.strip():
                    row, failed = self._row_in(line, number, self.path)
                    if self.has(row):
                        raise _foreign(number, self.path)
                    self._starts[row], self._failed[row] = self._end, failed
                self._end += len(line)
                self._hash.update(line)

    def begin(self, retry_failed: bool) -> None:
        """Drops a torn last line, and the failed rows if they are to run again."""
        if self.torn:
            self._check_untouched()
            self._file.truncate(self._end)
            self.torn = 0
        if retry_failed and self.failed:
            self._rewrite(np.sort(self._starts[(self._starts >= 0) & ~self._failed]))
            self.read(self._fingerprints)

    def append(self, results: Sequence[Result]) -> None:
        self._check_untouched()
        data = b"".join(result.line for result in results)
        self._hash.update(data)
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]  # a write may be partial when the disk fills up
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        for result in results:
            self._starts[result.row], self._failed[result.row] = self._end, result.error is not None
            self._end += len(result.line)

    def finish(self, ordered: bool) -> None:
        """Sorts the lines if asked to. Holding them back during the run instead would lose them in a crash."""
        if ordered and (np.diff(self._starts[1:]) < 0).any():
            self._rewrite(self._starts[1:])
        else:
            self._check_untouched(every_byte=True)

    def _row_in(self, line: bytes, number: int, path: Path) -> tuple[int, bool]:
        """The row that a stored line answers, and whether it failed."""
        try:
            fields = json.loads(line)
            row, id, failed = fields["row"], id_in(fields), error_of(fields) is not None
            # Releases differ in the id that they give a row which they cannot read, so only its number counts.
            unreadable = failed and (fields["error"] or {}).get("code") == "invalid_row"
            ours = type(row) is int and row > 0 and (self._ids[row - 1] == id_hash(id) or unreadable)
            ours &= "usage" in fields or "response" in fields
        except (ValueError, LookupError, TypeError, RecursionError):
            ours = False
        if not ours or not line.endswith(b"\n"):
            raise _foreign(number, path)
        if not (failed or self._fingerprints is None or may_be_ours(self._fingerprints, row, line)):
            raise ParameterError(
                "output",
                f"line {number} of {path} is not the answer that this job wrote for row {row}. If the file is another "
                "job's, move it back beside its own .job file. If the line was edited, undo that or delete the line",
            )
        for name in sorted(name for name in fields.keys() & self._never_copied if fields[name] is not None):
            raise ParameterError(
                "output",
                f"an older unmask wrote line {number} of {path} and only copied the column {name!r}, "
                "which now sets a decoding parameter; delete the lines that have it, to have them redone",
            )
        return row, failed

    def _lines_at(self, starts: Iterable[int]) -> Iterator[bytes]:
        """Yields the lines at these offsets.

        It checks the file before and after, so that a wrong copy is never kept.
        """
        self._check_untouched(every_byte=True)
        with self.path.open("rb") as file:
            for start in starts:
                file.seek(start)
                yield file.readline()
        self._check_untouched(every_byte=True)

    def _rewrite(self, starts: Iterable[int]) -> None:
        with replacing(self.path) as scratch:
            with scratch.open("wb") as file:
                file.writelines(self._lines_at(starts))
            old, self._file = self._file, _locked(scratch)
        old.close()  # only now, so that whichever file has the name is locked

    def _check_untouched(self, every_byte: bool = False) -> None:
        """Stops the job if another program has changed the file."""
        same = is_at(self._file, self.path) and os.fstat(self._file.fileno()).st_size == self._end + self.torn
        if not same or (every_byte and digest(self.path) != self._hash.hexdigest()):
            raise changed(self.path)


class Piped:
    """Standard output. Nothing can be read back from it, so there is no resume."""

    def __init__(self, stream: BinaryIO, ordered: bool) -> None:
        self._stream, self._ordered = stream, ordered
        self._held: dict[int, bytes] = {}  # by their place in the output
        self.done = self.failed = 0

    def has(self, row: int) -> bool:
        return False

    def append(self, results: Sequence[Result]) -> None:
        for result in results:
            self.failed += result.error is not None
            self._held[result.row if self._ordered else self.done + 1] = result.line
            while self.done + 1 in self._held:
                self.done += 1
                self._stream.write(self._held.pop(self.done))
        self._stream.flush()


def scratch_of(path: Path) -> Path:
    """Where a file's replacement is written. The name is fixed, so that kills leave at most one behind."""
    return path.with_name(f".{path.name}.unmask-scratch")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file that takes `path`'s place once it is complete and on disk."""
    scratch = scratch_of(path)
    with writing(path):
        scratch.unlink(missing_ok=True)
        scratch.touch(exist_ok=False)
        try:
            if path.exists():
                shutil.copymode(path, scratch)
            yield scratch
            _sync(scratch)
            scratch.replace(path)
            _sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a message that says how to go on."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Once there is room" if full else f"Once you can write to it and to the folder {path.parent}"
        cause = error.strerror or error
        raise ParameterError(
            "output", f"cannot write {path}: {cause}. {advice}, the same command resumes the job"
        ) from None


def changed(path: Path) -> ParameterError:
    return ParameterError(
        "output",
        f"{path} was edited, replaced or deleted while the job ran, so the job has stopped. "
        "The same command does the rows that are missing",
    )


def _foreign(number: int, path: Path) -> ParameterError:
    return ParameterError(
        "output",
        f"line {number} of {path} is damaged, repeated or from another job, and not the answer of a row that this "
        "input has; delete that line and run the command again, or give another --output",
    )


def _is_torn(line: bytes) -> bool:
    """Whether a crash cut a line short: it is the start of one of ours, or the zeros that a power cut leaves."""
    if line.endswith(b"\n") and b"\0" not in line:
        return False
    return _LINE_START.startswith(line.partition(b"\0")[0].strip()[: len(_LINE_START)])


def _locked(path: Path) -> BinaryIO:
    with writing(path):
        file = path.open("ab", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ParameterError("output", f"another run is writing {path}; wait for it, or stop it") from None
    return file


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether the open file is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
