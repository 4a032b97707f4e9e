"""An answer as a few flat columns beside its whole JSON line. Ray Data adds these, and Parquet's format 1 has them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from unmask.batch.input.survey import windows
from unmask.batch.output.answers import valid
from unmask.batch.output.lines import as_plain, id_in
from unmask.batch.output.packed import PackedLines

_TEXT, _COUNT = pyarrow.string(), pyarrow.int64()
_TEXTS, _COUNTS = ("text", "reasoning", "finish_reason"), ("prompt_tokens", "completion_tokens")
ANSWER = pyarrow.schema(
    {**dict.fromkeys(_TEXTS, _TEXT), **dict.fromkeys(_COUNTS, _COUNT), "error": _TEXT, "output": _TEXT}
)
_SCHEMA = pyarrow.schema([("row", _COUNT), ("id", _TEXT), *ANSWER], metadata={"unmask.format_version": "1"})


def answer_cells(line: dict[str, Any], text: str) -> dict[str, Any]:
    """The values of `ANSWER` for a line and its JSON text."""
    fields = as_plain(line)
    texts = {name: fields.get(name) for name in _TEXTS} | {"error": (fields["error"] or {}).get("message")}
    counts = {name: (fields["usage"] or {}).get(name) for name in _COUNTS}
    return {name: value and valid(value) for name, value in texts.items()} | counts | {"output": text}


class FlatTable(PackedLines):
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
        key = {"row": fields["row"], "id": valid(id) if isinstance(id, str) else json.dumps(id)}
        rows.append(key | answer_cells(fields, text))
    return pyarrow.Table.from_pylist(rows, _SCHEMA)
