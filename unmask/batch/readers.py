"""Reads a data set, one row at a time: JSON Lines, Parquet, CSV or text."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from pydantic_core import from_json

from unmask.batch.columns import Columns, is_openai, is_set
from unmask.batch.delimited import Rows, check_names, read_delimited
from unmask.batch.shards import Format, Line, Shard
from unmask.config.strict_json import unique_keys
from unmask.errors import ParameterError

MAX_DEPTH = 64  # of nested JSON
_DOCUMENT = re.compile(r"\s*(\[\s*(\{|$)|\{\s*$)")


@dataclass(frozen=True, slots=True)
class Record:
    number: int  # from 1 over all files, without headers and blank lines, so it is the same however they were saved
    line: int  # where it starts in its file; in Parquet, its number there
    fields: dict[str, Any]  # with a fault, at most its id
    fault: str | None = None  # why it cannot be read
    from_arrow: bool = False  # Arrow pads each object in a column with the others' keys, set to null
    file: str | None = None  # if there are several

    @property
    def id(self) -> Any:
        batch_line = is_openai(self.fields) or (self.fault and "custom_id" in self.fields)
        given = self.fields.get("custom_id" if batch_line else "id")
        return given if is_set(given) else self.number

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


def read_records(shards: Sequence[Shard], columns: Columns) -> Iterator[Record]:
    """A broken row is a record with a fault. A file in which rows cannot be told apart raises `ParameterError`."""
    numbers = count(1)
    for shard in shards:
        from_arrow, file = shard.format == "parquet", shard.name if len(shards) > 1 else None
        for line, fields, fault in _READERS[shard.format](shard, columns):
            yield Record(next(numbers), line, fields, fault, from_arrow, file)


def _filled_lines(shard: Shard) -> Iterator[tuple[int, Line]]:
    return enumerate(line for line in shard.lines() if line.text.strip())


def _text(shard: Shard, columns: Columns) -> Rows:
    name = columns.prompt_column or "prompt"
    for index, line in _filled_lines(shard):
        text = line.text.rstrip(" \t\n")
        if not index and not shard.options.input_format:
            cells = re.split(r'"?[\t,;]"?', text.strip('"').casefold())
            if len(cells) > 1 and {each.casefold() for each in columns.prompts or columns.jinja.columns} & set(cells):
                raise shard.unreadable(
                    f"its first line, {text[:200]!r}, looks like a table's header. "
                    "Give --input-format csv if it is one, or --input-format text"
                )
        yield line.number, {} if line.fault else {name: text}, line.fault


def _jsonl(shard: Shard, columns: Columns) -> Rows:
    id_name = None  # looked up at the first broken line
    for index, line in _filled_lines(shard):
        row = line.fault or _json_object(line.text)
        if not index and (_DOCUMENT.match(line.text) or _is_by_column(row, columns)):
            raise shard.unreadable(
                "it is one JSON document, and JSON Lines has one whole object on each line. "
                'From pandas, use to_json(orient="records", lines=True)'
            )
        if isinstance(row, str):
            id_name = id_name or _id_name(shard)
            yield line.number, _legible_id(line.text, id_name), row
        else:
            yield line.number, row, None


def _id_name(shard: Shard) -> str:
    """A broken line may show both an `id` and a `custom_id`. It is taken to be of the first whole line's kind."""
    rows = (line.fault or _json_object(line.text) for _, line in _filled_lines(shard))
    return "custom_id" if is_openai(next((row for row in rows if isinstance(row, dict) and row), {})) else "id"


def _is_by_column(row: dict[str, Any] | str, columns: Columns) -> bool:
    """pandas writes {column: {row's index: value}} by default."""
    if isinstance(row, str) or not row or not all(isinstance(value, dict) for value in row.values()):
        return False
    return any(name in row for name in columns.prompts) or all("0" in value for value in row.values())


def _json_object(text: str) -> dict[str, Any] | str:
    too_deep = f"the line nests deeper than {MAX_DEPTH} levels"
    try:
        value = _DECODER.decode(text.strip())
    except json.JSONDecodeError as error:
        return f"the line is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        return f"the line is not valid JSON: {error}"
    except RecursionError:
        return too_deep
    if not isinstance(value, dict):
        return f"the line must be a JSON object; got {reprlib.repr(value)}"
    return too_deep if text.count("[") + text.count("{") > MAX_DEPTH and _deeper(value, MAX_DEPTH) else value


def _deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_deeper(item, levels - 1) for item in (value.values() if type(value) is dict else value))


def _legible_id(text: str, name: str) -> dict[str, Any]:
    """The id of a broken line, if it comes before the break."""
    try:
        try:
            json.loads(text)
        except json.JSONDecodeError as error:
            text = text[: error.pos]
        value = from_json(text.encode(errors="replace"), allow_partial=True)
    except (ValueError, RecursionError):
        return {}
    return {name: value[name]} if isinstance(value, dict) and isinstance(value.get(name), str | int) else {}


def _parquet(shard: Shard, columns: Columns) -> Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        # These settings keep one page of each column in memory; the defaults keep a whole row group.
        with parquet.ParquetFile(shard.path, buffer_size=2**16, pre_buffer=False) as file:
            check_names(shard, file.schema_arrow.names)
            batches = file.iter_batches(batch_size=256, use_threads=False)
            for number, row in enumerate(chain.from_iterable(b.to_pylist(maps_as_pydicts="strict") for b in batches)):
                yield number + 1, row, None
    except ParameterError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        cause = f"it is damaged, is not Parquet, or holds a value that cannot be read: {error}"
        raise shard.unreadable(cause) from None


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_READERS: dict[Format, Callable[[Shard, Columns], Rows]] = {
    "jsonl": _jsonl,
    "parquet": _parquet,
    "csv": read_delimited,
    "text": _text,
}
