"""Outputs that cannot grow by a line: Parquet, compressed JSON Lines, and anything in remote storage.

Rows gather in the journal, OUTPUT.partial, which resumes as any JSON Lines does. When the run ends, they are merged
with the rows that the output already has, and the new output appears whole, by one rename.
"""

import heapq
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow

from unmask.batch.input.data_set import DataSet
from unmask.batch.options import Job
from unmask.batch.output.files import changed, is_at, journal_of, replacing
from unmask.batch.output.jsonl import Output
from unmask.batch.output.lines import Outcome, Result
from unmask.batch.output.manifest import Manifest
from unmask.batch.output.remote import Mirror
from unmask.errors import ParameterError

T = TypeVar("T")


class Packed(Output):
    """Appends rows to the journal, and packs them into the target. A `mirror` copies both to remote storage.

    The target holds JSON Lines, compressed if there is a `codec`. Subclasses write Parquet.
    """

    def __init__(self, target: Path, data: DataSet, job: Job, mirror: Mirror | None, codec: str | None = None) -> None:
        super().__init__(journal_of(target), data, job)
        self.target, self._stamp, self._mirror, self._codec = target, _stamp(target), mirror, codec
        self._has_news = super().saved_rows is not None  # the journal may have rows that the target lacks

    def close(self) -> None:
        if not self._has_news and is_at(self._file, self.path):
            self.path.unlink()
        super().close()

    @property
    def saved_rows(self) -> Path | None:
        return self.target if self._stamp else super().saved_rows

    def read(self, manifest: Manifest) -> None:
        super().read(manifest)
        try:
            self._read_target()
        except ParameterError:
            raise
        except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is not as this job wrote it ({error}). Move it away, or give another --output"
            raise ParameterError("output", f"cannot resume {self.target}: {cause}") from None
        if self._mirror:
            self._mirror.take_over()

    def _read_target(self) -> None:
        """Counts the target's rows as done, unless they are to run again or the journal has them."""
        last = 0
        for outcome in self._outcomes() if self._stamp else ():
            if outcome.row <= last:
                raise ValueError(f"row {outcome.row} is repeated or out of order")
            last = outcome.row
            if self._starts[outcome.row] < 0 and not self._runs_again(outcome, self.manifest.has_stale_cuts):
                self._mark(outcome)

    def append(self, results: Sequence[Result]) -> None:
        self._has_news = True
        super().append(results)
        if self._mirror:
            self._mirror.grew(self._end)

    def _rewrite(self, starts: Iterable[int]) -> None:
        super()._rewrite(starts)
        if self._mirror:
            self._mirror.replace_journal()

    def finish(self) -> None:
        """Writes the target, always in input order."""
        self._check_target()
        if self._has_news:
            if self._mirror:
                self._mirror.save()  # so that a failure from here on loses no row
            with replacing(self.target) as scratch:
                self._pack(scratch)
                self._check_target()
            if self._mirror:
                self._mirror.save_target()
            self._has_news = False
            self.record(replace(self.manifest, has_stale_cuts=False))
        if self._mirror:
            self._mirror.finish()

    def _check_target(self) -> None:
        if _stamp(self.target) != self._stamp:
            raise changed(self.target)

    def _journal_lines(self) -> Iterator[tuple[int, bytes]]:
        """The journal's lines with their row numbers, in input order."""
        rows = np.flatnonzero(self._starts >= 0)
        return zip(map(int, rows), self._lines_at(self._starts[rows]), strict=True)

    def _merged(self, from_target: Iterable[tuple[int, T]], from_journal: Iterable[tuple[int, T]]) -> Iterator[T]:
        """One item for each row that is done. Both sources give row numbers and items, in input order."""
        kept = ((row, item) for row, item in from_target if self.has(row) and self._starts[row] < 0)
        return map(itemgetter(1), heapq.merge(kept if self._stamp else (), from_journal, key=itemgetter(0)))

    def _write_lines(self, lines: Iterable[bytes], path: Path) -> None:
        with pyarrow.output_stream(path, self._codec) as stream:
            stream.writelines(lines)

    def _read_lines(self) -> Iterator[bytes]:
        with io.BufferedReader(pyarrow.input_stream(self.target, self._codec)) as file:
            yield from file

    def _outcomes(self) -> Iterator[Outcome]:
        """The target's rows. It refuses a target that this job did not write."""
        for number, line in enumerate(self._read_lines(), 1):
            outcome = self._outcome_in(line, number, self.target)
            # A row that is done again has the fingerprint of its new answer.
            if self._starts[outcome.row] < 0 and not (outcome.cut and self.manifest.has_stale_cuts):
                self._check_fingerprint(outcome, line, number, self.target)
            yield outcome

    def _pack(self, path: Path) -> None:
        """Writes every row that is done to a new file, in input order."""
        stored = ((json.loads(line)["row"], line) for line in self._read_lines())
        self._write_lines(self._merged(stored, self._journal_lines()), path)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """What tells that a file has changed. None if it is missing or empty."""
    if not path.exists() or not (status := path.stat()).st_size:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
