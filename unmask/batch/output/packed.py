"""Outputs that cannot grow by a line: Parquet and compressed JSON Lines.

Rows gather in OUTPUT.partial, which resumes as any JSON Lines does. The output appears whole, by one rename.
"""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from unmask.batch.input.columns import Columns
from unmask.batch.input.files import open_bytes
from unmask.batch.input.survey import windows
from unmask.batch.output.jsonl import Output, changed, is_at, replacing
from unmask.batch.output.lines import Result, error_of, id_in, is_openai_answer
from unmask.errors import ParameterError

_TEXT, _COUNT = pyarrow.string(), pyarrow.int64()
ANSWER = pyarrow.schema(
    {
        **dict.fromkeys(("text", "reasoning", "finish_reason"), _TEXT),
        **dict.fromkeys(("prompt_tokens", "completion_tokens"), _COUNT),
        **dict.fromkeys(("error", "output"), _TEXT),
    }
)
SCHEMA = pyarrow.schema([("row", _COUNT), ("id", _TEXT), *ANSWER], metadata={"unmask.format_version": "1"})


def journal_of(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


class Packed(Output):
    """Appends rows to the journal, OUTPUT.partial, and packs them into the target when the job ends."""

    def __init__(self, target: Path, codec: str | None, ids: Sequence[int], columns: Columns) -> None:
        """Without a codec, the target is Parquet."""
        super().__init__(journal_of(target), ids, columns)
        self._target, self._codec, self._stamp = target, codec, _stamp(target)
        self._has_news = super().saved_rows is not None  # the journal may have rows that the target lacks

    def close(self) -> None:
        if not self._has_news and is_at(self._file, self.path):
            self.path.unlink()
        super().close()

    @property
    def saved_rows(self) -> Path | None:
        return self._target if self._stamp else super().saved_rows

    def restore(self) -> None:
        """Copies a finished target's rows back to the journal, except those that the journal already has."""
        if not self._stamp:
            return
        self.begin(retry_failed=False)
        for lines in windows(enumerate(self._unpack(), 1), lambda numbered: len(numbered[1])):
            found = {self._row_in(line, number, self._target): line for number, line in lines}
            new = {row: Result(row, line, "" if failed else None) for (row, failed), line in found.items()}
            super().append([result for row, result in new.items() if not self.has(row)])

    def append(self, results: Sequence[Result]) -> None:
        self._has_news = True
        super().append(results)

    def finish(self, ordered: bool) -> None:
        """Writes the target, always in input order."""
        if _stamp(self._target) != self._stamp:
            self._has_news = True  # the journal may now be the only copy
            raise changed(self._target)
        if self._has_news:
            with replacing(self._target) as scratch:
                self._pack(self._lines_at(self._starts[1:]), scratch)
                if _stamp(self._target) != self._stamp:
                    raise changed(self._target)
            self._has_news = False

    def _pack(self, lines: Iterable[bytes], path: Path) -> None:
        if self._codec:
            with pyarrow.output_stream(path, self._codec) as stream:
                stream.writelines(lines)
        else:
            with parquet.ParquetWriter(path, SCHEMA, compression="zstd") as writer:
                for group in windows(lines, len):
                    writer.write_table(output_table(group))

    def _unpack(self) -> Iterator[bytes]:
        try:
            if self._codec:
                with io.BufferedReader(open_bytes(self._target, self._codec)) as file:  # type: ignore[type-var]
                    yield from file
                return
            with parquet.ParquetFile(self._target) as table:
                if not (table.schema_arrow.metadata or {}).items() >= SCHEMA.metadata.items():
                    raise ValueError("it has another format version, or none")
                for batch in table.iter_batches(batch_size=256):
                    lines = [text.encode() + b"\n" for text in batch["output"].to_pylist()]
                    if not output_table(lines).equals(pyarrow.table(batch)):  # writing it again would lose the edit
                        raise ValueError("it has been edited")
                    yield from lines
        except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is not as this job wrote it ({error}). Move it away, or give another --output"
            raise ParameterError("output", f"cannot resume {self._target}: {cause}") from None


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """What tells that a file has changed. None if it is missing or empty."""
    if not path.exists() or not (status := path.stat()).st_size:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def answer_cells(line: dict[str, Any], text: str) -> dict[str, Any]:
    """The values of `ANSWER` for a line and its JSON text."""
    answer, usage = line, line.get("usage")
    if is_openai_answer(line):
        body = line["response"]["body"] if line["response"] else {}
        first = (body.get("choices") or [{}])[0]
        message = first.get("message", {})
        answer = {"text": message.get("content"), "reasoning": message.get("reasoning")} | first
        usage = body.get("usage")
        if body.get("object") == "response":
            parts = [part for item in body["output"] for part in item.get("content") or ()]
            answer = {
                name: "".join(part["text"] for part in parts if part["type"] == kind) or None
                for name, kind in (("text", "output_text"), ("reasoning", "reasoning_text"))
            }
    cells = {name: _valid(answer.get(name)) for name in ("text", "reasoning", "finish_reason")}
    for name, other in (("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")):
        cells[name] = (usage or {}).get(name, (usage or {}).get(other))
    return cells | {"error": _valid(error_of(line)), "output": text}


def output_table(lines: Sequence[bytes]) -> pyarrow.Table:
    rows = []
    for text in (line.decode().removesuffix("\n") for line in lines):
        id = id_in(fields := json.loads(text))
        key = {"row": fields["row"], "id": _valid(id) if isinstance(id, str) else json.dumps(id)}
        rows.append(key | answer_cells(fields, text))
    return pyarrow.Table.from_pylist(rows, SCHEMA)


def _valid(text: str | None) -> str | None:
    """Escapes any lone surrogate, which JSON allows and Arrow refuses."""
    return text and text.encode(errors="backslashreplace").decode()
