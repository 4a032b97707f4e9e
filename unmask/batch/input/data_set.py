"""A job's input as a whole."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import pyarrow
import xxhash

from unmask.batch.input.columns import Columns
from unmask.batch.input.files import Shard
from unmask.batch.input.readers import Record, read_records
from unmask.batch.input.schema import schema_of, tables_of
from unmask.batch.input.survey import Survey, by_prefix


class DataSet(Survey):
    """A job's input files. It checks them before the run, and stops the job if one changes during it."""

    def __init__(self, shards: Sequence[Shard], columns: Columns) -> None:
        self._stamps = [shard.stamp() for shard in shards]
        super().__init__(shards, columns)

    @cached_property
    def digests(self) -> list[str]:
        """A digest of the first shard, one of the first two, and so on. A job that has any of them may go on."""
        digests: list[str] = []
        joined = xxhash.xxh3_128()
        for shard in self.shards:
            own = shard.digest()
            if shard.partition:
                own = xxhash.xxh3_128_hexdigest(json.dumps([own, shard.partition]).encode())
            joined.update((f" {own}" if digests else own).encode())
            digests.append(joined.hexdigest() if digests else own)
        return digests

    @cached_property
    def schema(self) -> pyarrow.Schema:
        """Every column of every shard. The types of text files are inferred, which takes a pass over them."""
        return schema_of(self.shards, self.columns)

    def tables(self) -> Iterator[pyarrow.Table]:
        """All rows in order, a few thousand at a time. A row that cannot be read is null, but for its id."""
        for index, shard in enumerate(self.shards):
            self._check_unchanged(index, index + 1)
            yield from tables_of(shard, self.columns, self.schema)
            self._check_unchanged(index, index + 1)

    def missing(self, is_done: Callable[[int], bool], limit: int | None = None) -> Iterator[Record]:
        """Those of the first `limit` rows that are not done, with the ones that share a prefix next to each other."""
        records = islice(read_records(self.shards, self.columns), min(limit or self.rows, self.rows))
        places = {shard.name: index for index, shard in enumerate(self.shards)}
        first = 0
        for window in by_prefix((record for record in records if not is_done(record.number)), self.columns):
            last = places.get(max(window, key=lambda record: record.number).file or "", 0)
            self._check_unchanged(first, last + 1)  # only the shards just read, since each check may be a request
            first = last
            yield from window
        self._check_unchanged(0, len(self.shards))

    def _check_unchanged(self, start: int, end: int) -> None:
        for shard, stamp in zip(self.shards[start:end], self._stamps[start:end], strict=True):
            if shard.stamp() != stamp:
                raise shard.unreadable("it changed while the job ran. Put it back, and the same command resumes")
