"""An answer as a few flat columns beside its whole JSON line. Ray Data adds these, and Parquet's format 1 has them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow
from pyarrow import parquet

from unmask.batch.input.schema import TEXT, fitted
from unmask.batch.input.survey import windows
from unmask.batch.output.answers import ALWAYS, OF_EACH_ANSWER, OF_THE_ROW, cells_of
from unmask.batch.output.lines import id_in
from unmask.batch.output.packed import Packed

ANSWER = pyarrow.schema({name: (OF_EACH_ANSWER | OF_THE_ROW)[name] for name in ALWAYS} | {"output": TEXT})
_SCHEMA = pyarrow.schema([("row", pyarrow.int64()), ("id", TEXT), *ANSWER], metadata={"unmask.format_version": "1"})


class FlatTable(Packed):
    """Parquet in format 1, for the jobs that began in it."""

    def _write_lines(self, lines: Iterable[bytes], path: Path) -> None:
        with parquet.ParquetWriter(path, _SCHEMA, compression="zstd") as writer:
            for group in windows(lines, len):
                writer.write_table(_table(group))

    def _read_lines(self) -> Iterator[bytes]:
        with parquet.ParquetFile(self.target) as file:
            if not (file.schema_arrow.metadata or {}).items() >= _SCHEMA.metadata.items():
                raise ValueError("it has another format version, or none")
            for batch in file.iter_batches(batch_size=256):
                lines = [text.encode() + b"\n" for text in batch["output"].to_pylist()]
                for stored, row in zip(batch.to_pylist(), _table(lines).to_pylist(), strict=True):
                    # An earlier release left out the finish reason of a /v1/responses line.
                    if stored not in (row, row | {"finish_reason": None}):
                        raise ValueError("it has been edited")  # writing it again would lose the edit
                yield from lines


def _table(lines: Sequence[bytes]) -> pyarrow.Table:
    rows = []
    for text in (line.decode().removesuffix("\n") for line in lines):
        id = id_in(fields := json.loads(text))
        key = {"row": fields["row"], "id": fitted(id if isinstance(id, str) else json.dumps(id), TEXT)}
        rows.append(key | cells_of(fields, ALWAYS) | {"output": text})
    return pyarrow.Table.from_pylist(rows, _SCHEMA)
