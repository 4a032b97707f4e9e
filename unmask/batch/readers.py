"""Reads an input file, one row at a time: JSON Lines, Parquet, CSV or text."""

import csv
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from unmask.batch.columns import KNOWN, from_cell, has_decision_columns
from unmask.errors import ParameterError
from unmask.strict_json import most_repeated, unique_keys

Format = Literal["jsonl", "parquet", "csv", "text"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
}
MAX_LINE = 2**24  # characters
MAX_DEPTH = 64  # of nested JSON
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Record:
    number: int  # from 1, without headers and blank lines, so it is the same however the file was saved
    line: int  # where it starts in the file; in Parquet, its number
    fields: dict[str, Any]
    fault: str | None = None  # why it cannot be read
    from_arrow: bool = False  # Arrow pads each object in a column with the others' keys, set to null


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    text: str  # with its "\n"
    fault: str | None


_Rows = Iterator[tuple[int, dict[str, Any] | str]]  # a line's number, and its fields or its fault


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in SUFFIXES:
        raise unreadable(path, f"its name ends in none of {', '.join(SUFFIXES)}; say what it is with --input-format")
    return SUFFIXES[path.suffix.lower()]


def read_records(path: Path, format: Format, prompt_column: str | None = None) -> Iterator[Record]:
    """A broken row is a record with a fault. A file in which rows cannot be told apart raises `ParameterError`."""
    for number, (line, row) in enumerate(_READERS[format](path, prompt_column or "prompt"), 1):
        fields, fault = ({}, row) if isinstance(row, str) else (row, None)
        yield Record(number, line, fields, fault, from_arrow=format == "parquet")


def unreadable(path: Path, cause: str) -> ParameterError:
    return ParameterError("input", f"cannot read {path}: {cause}")


def _lines(path: Path) -> Iterator[_Line]:
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if number == 1 and ("\0" in text or text.startswith(("\udcff\udcfe", "\udcfe\udcff"))):
                raise unreadable(path, "it is UTF-16, compressed or binary; save it as UTF-8 text")
            fault = None
            if len(text) > MAX_LINE and not text.endswith("\n"):
                quotes = text.count('"')
                while text and not text.endswith("\n"):
                    quotes += (text := file.readline(MAX_LINE)).count('"')
                # A short line takes its place, with an open quote if it had one, so that a CSV reader stays in step.
                text, fault = '"\n' if quotes % 2 else "-\n", f"the line is longer than {MAX_LINE:,} characters"
            elif not text.isascii() and _UNDECODED.search(text):
                fault = "the line is not UTF-8; save the file as UTF-8"
            yield _Line(number, text.removeprefix("\ufeff"), fault)  # joined files have a BOM on later lines too


def _filled_lines(path: Path) -> Iterator[_Line]:
    return (line for line in _lines(path) if line.text.strip())


def _text(path: Path, prompt_column: str) -> _Rows:
    for line in _filled_lines(path):
        yield line.number, line.fault or {prompt_column: line.text.rstrip(" \t\n")}


def _jsonl(path: Path, prompt_column: str) -> _Rows:
    for index, line in enumerate(_filled_lines(path)):
        if not index and (line.text.strip() in ("[", "{") or line.text.lstrip().startswith("[{")):
            raise unreadable(path, "it is one JSON document, and JSON Lines has one whole object on each line")
        yield line.number, line.fault or _json_object(line.text)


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


def _csv(path: Path, prompt_column: str) -> _Rows:
    lines = _lines(path)
    first = next((line for line in lines if line.text.strip(",; \t\n") and not line.text.startswith("sep=")), None)
    if first is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    spellings = {_letters(name): name for name in (*KNOWN, prompt_column)}

    def spelled(cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        return [name if (known := spellings.get(_letters(name), name)) in names else known for name in names]

    # The delimiter is the one under which the header has a column of prompts, or those of decisions.
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        spaced = f"{delimiter} " in first.text  # typed by hand, with a space after each delimiter
        split = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced)
        found = set(spelled(next(split([first.text]))))
        if {prompt_column, "messages"} & found or has_decision_columns(found):
            break
    else:
        raise unreadable(
            path,
            f"the header, on line {first.number}, has no column {prompt_column!r}: it is {first.text.strip()[:200]!r}. "
            "Start the file with the header, or name the column with --prompt-column",
        )
    rows = _csv_cells(path, chain([first], lines), split)
    _, header = next(rows)
    if isinstance(header, str):
        raise unreadable(path, f"in the header, on line {first.number}: {header}")
    names = [name or f"column_{index}" for index, name in enumerate(spelled(header), 1)]
    _check_names(path, names)
    for number, cells in rows:
        if isinstance(cells, str):
            yield number, cells
        elif len(cells) != len(names):
            counts = f"the row has {len(cells)} cells and the header has {len(names)}"
            yield number, f"{counts}; put double quotes around a cell that holds {delimiter!r} or a line break"
        elif cells != header or len(header) == 1:  # joined files repeat the header
            named = zip(names, header, cells, strict=True)
            yield number, {name: from_cell(name, cell, prompt_column) for name, title, cell in named if title or cell}


def _letters(name: str) -> str:
    """A spreadsheet's "Max Tokens" is `max_tokens`."""
    return re.sub(r"[\s_-]", "", name.casefold())


def _csv_cells(path: Path, lines: Iterator[_Line], split: Callable[..., Any]) -> Iterator[tuple[int, list[str] | str]]:
    taken: list[_Line] = []  # the lines of the row that is being read

    def take(line: _Line) -> str:
        taken.append(line)
        return line.text

    reader = split(map(take, lines), strict=True)
    while True:
        taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            cause = f'its quotes do not pair up ({error}); write a quote inside a quoted cell as ""'
            if len(taken) > 1 or taken[0].text.count('"') % 2:  # nothing says where the next row starts
                raise unreadable(path, f"in the row that starts on line {taken[0].number}, {cause}") from None
            yield taken[0].number, f"the row cannot be read: {cause}"
        else:
            fault = next((line.fault for line in taken if line.fault), None)
            if fault or any(cell.strip() for cell in cells):
                yield taken[0].number, fault or cells


def _parquet(path: Path, prompt_column: str) -> _Rows:
    import pyarrow
    from pyarrow import parquet

    try:
        # These settings keep one page of each column in memory; the defaults keep a whole row group.
        with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            _check_names(path, file.schema_arrow.names)
            batches = file.iter_batches(batch_size=256, use_threads=False)
            yield from enumerate(chain.from_iterable(b.to_pylist(maps_as_pydicts="strict") for b in batches), 1)
    except ParameterError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        cause = f"it is damaged, is not Parquet, or holds a value that cannot be read: {error}"
        raise unreadable(path, cause) from None


def _check_names(path: Path, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise unreadable(path, f"it has two columns named {most_repeated(names)}")


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_READERS: dict[Format, Callable[[Path, str], _Rows]] = {
    "jsonl": _jsonl,
    "parquet": _parquet,
    "csv": _csv,
    "text": _text,
}
