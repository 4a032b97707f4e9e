"""A file of JSON Lines that is also the record of what is done: a row is done if its line is there, whole."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from unmask.batch.input.data_set import DataSet
from unmask.batch.input.files import digest, say
from unmask.batch.options import Job
from unmask.batch.output.files import changed, is_at, locked, replacing, writing
from unmask.batch.output.lines import Outcome, Result, as_plain, id_hash, id_in, may_be_ours, new_fingerprints
from unmask.batch.output.manifest import Identity, Manifest, stored_manifest
from unmask.errors import ParameterError

SYNC_SECONDS = 2.0  # the most work that a power cut loses
_LINE_START = b'{"id":'
_DONE, _FAILED, _CUT = 1, 2, 4  # the bits of a row's state


class Output:
    """An output file, locked against other runs. The system drops the lock however the process ends."""

    def __init__(self, path: Path, data: DataSet, job: Job) -> None:
        self.path, self._data, self._job = path, data, job
        self.target = path  # the file that the user named
        # Columns that set parameters are not copied. If a line has one, an older unmask wrote it and ignored the value.
        self._never_copied = data.columns.params - {"logprobs", "prompt_logprobs", "mode"}
        self._file = locked(path)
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
        return int(np.count_nonzero(self._states))

    @property
    def failed(self) -> int:
        return int(np.count_nonzero(self._states & _FAILED))

    @property
    def cut(self) -> int:
        return int(np.count_nonzero(self._states & _CUT))

    def has(self, row: int) -> bool:
        return bool(self._states[row])

    def read(self, manifest: Manifest) -> None:
        """Checks that any stored rows are this job's, and finds those that need not run again. It changes no file."""
        self.resumed = stored_manifest(self.target, self.saved_rows)
        self.manifest = self._carried_on(manifest)
        self._states = np.zeros(self._data.rows + 1, np.uint8)  # by row number
        self._scan(has_more_room=self.resumed is not None and manifest.raises_a_limit_of(self.resumed))

    def _carried_on(self, manifest: Manifest) -> Manifest:
        if self.resumed is None:
            return manifest
        return manifest.after(self.resumed, self.saved_rows or self.target, self._job.retry_failed, self._data.digests)

    def _runs_again(self, outcome: Outcome, has_more_room: bool) -> bool:
        """Whether a stored row is to be redone. `has_more_room` says that a limit on length was raised since."""
        may_grow = has_more_room and outcome.cut and outcome.tokens < self.manifest.settings.get("max_tokens", math.inf)
        if outcome.row <= (self._job.limit or self._data.rows):
            return may_grow or (self._job.retry_failed and bool(outcome.error))
        if may_grow:  # dropping it would lose its answer, and keeping it would hide it from a later retry
            raise ParameterError(
                "limit", f"row {outcome.row} was cut short too, and is to be redone with the rest; leave out --limit"
            )
        return False

    def _scan(self, has_more_room: bool = False) -> None:
        self._starts = np.full(self._data.rows + 1, -1)  # by row number: where its line starts
        self._end, self._hash = 0, xxhash.xxh3_128()
        self._torn = 0  # bytes of a last line that a crash cut short
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if _is_torn(line) and not file.peek(1):
                    self._torn = len(line)
                    break
                if line.strip():
                    outcome = self._outcome_in(line, number, self.path)
                    self._check_fingerprint(outcome, line, number, self.path)
                    if self._starts[outcome.row] >= 0:
                        raise _foreign(number, self.path)
                    self._starts[outcome.row] = self._end
                    if not self._runs_again(outcome, has_more_room):
                        self._mark(outcome)
                self._end += len(line)
                self._hash.update(line)

    def _mark(self, row: Outcome | Result) -> None:
        self._states[row.row] = _DONE | _FAILED * bool(row.error) | _CUT * row.cut

    def begin(self, identity: Identity) -> None:
        """Checks the loaded model, drops a torn last line and the rows that are to run again, and saves the manifest.

        The manifest comes last. Otherwise a crash could leave rows that were cut short, and no sign of the old limit.
        """
        manifest = self._carried_on(replace(self.manifest, model=identity.model, decoding=identity.decoding))
        if self._torn:
            say(f"dropping a torn last line of {self._torn:,} bytes")
            self._check_untouched()
            self._file.truncate(self._end)
            self._torn = 0
        has_line = self._starts >= 0
        if (has_line & (self._states == 0)).any():
            self._rewrite(np.sort(self._starts[has_line & (self._states != 0)]))
            self._scan()
        self.manifest = manifest
        if self.done < self._data.rows:  # the record of a finished job is left as it is
            manifest.save(self.target)

    def record(self, manifest: Manifest) -> None:
        """Saves a change to the manifest."""
        if manifest != self.manifest:
            manifest.save(self.target)
            self.manifest = manifest

    def append(self, results: Sequence[Result]) -> None:
        """Saves the rows' fingerprints and then their lines. In that order, no crash leaves a line without one."""
        self._check_untouched()
        if (known := self.manifest.fingerprints) is not None and (news := new_fingerprints(known, results)):
            self.record(replace(self.manifest, fingerprints=known | news))
        data = b"".join(result.line for result in results)
        self._hash.update(data)
        with writing(self.path):
            while data:
                data = data[self._file.write(data) :]  # a write may be partial when the disk fills up
            if time.monotonic() - self._synced > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        for result in results:
            self._starts[result.row] = self._end
            self._mark(result)
            self._end += len(result.line)

    def finish(self) -> None:
        """Sorts the lines if asked to. Holding them back during the run instead would lose them in a crash."""
        starts = self._starts[self._starts >= 0]
        if self._job.ordered and (np.diff(starts) < 0).any():
            self._rewrite(starts)
        else:
            self._check_untouched(every_byte=True)
        self.record(replace(self.manifest, has_stale_cuts=False))

    def _outcome_in(self, line: bytes, number: int, path: Path) -> Outcome:
        """How the row of a stored line ended. It refuses a line that answers no row of this input."""
        try:
            fields = json.loads(line)
            outcome = Outcome.of(as_plain(fields))
            # Releases differ in the id that they give a row which they cannot read, so only its number counts.
            unreadable = (fields["error"] or {}).get("code") == "invalid_row"
            row, id = outcome.row, id_in(fields)
            ours = type(row) is int and row > 0 and (self._data.ids[row - 1] == id_hash(id) or unreadable)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            ours = False
        if not ours or not line.endswith(b"\n"):
            raise _foreign(number, path)
        for name in sorted(name for name in fields.keys() & self._never_copied if fields[name] is not None):
            raise ParameterError(
                "output",
                f"an older unmask wrote line {number} of {path} and only copied the column {name!r}, "
                "which now sets a decoding parameter; delete the lines that have it, to have them redone",
            )
        return outcome

    def _check_fingerprint(self, outcome: Outcome, line: bytes, number: int, path: Path) -> None:
        known = self.manifest.fingerprints
        if not (outcome.error or known is None or may_be_ours(known, outcome.row, line)):
            raise ParameterError(
                "output",
                f"line {number} of {path} is not the answer that this job wrote for row {outcome.row}. If the file is "
                "another job's, move it back beside its own .job file. If the line was edited, undo that or delete it",
            )

    def _lines_at(self, starts: Iterable[int]) -> Iterator[bytes]:
        """The lines at these offsets. The file is checked before and after, so that a wrong copy is never kept."""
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
            old, self._file = self._file, locked(scratch)
        old.close()  # only now, so that whichever file has the name is locked

    def _check_untouched(self, every_byte: bool = False) -> None:
        """Stops the job if another program has changed the file."""
        same = is_at(self._file, self.path) and os.fstat(self._file.fileno()).st_size == self._end + self._torn
        if not same or (every_byte and digest(self.path) != self._hash.hexdigest()):
            raise changed(self.path)


class Piped:
    """Standard output. Nothing can be read back from it, so there is no resume."""

    def __init__(self, stream: BinaryIO, ordered: bool) -> None:
        self._stream, self._ordered = stream, ordered
        self._held: dict[int, bytes] = {}  # by their place in the output
        self.done = self.failed = self.cut = 0

    def has(self, row: int) -> bool:
        return False

    def append(self, results: Sequence[Result]) -> None:
        for result in results:
            self.failed += bool(result.error)
            self.cut += result.cut
            self._held[result.row if self._ordered else self.done + 1] = result.line
            while self.done + 1 in self._held:
                self.done += 1
                self._stream.write(self._held.pop(self.done))
        self._stream.flush()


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
