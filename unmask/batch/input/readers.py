"""Reads a data set, one row at a time: JSON Lines, Parquet, Arrow, CSV or text."""

import csv
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, dropwhile, islice
from typing import Any

from unmask.batch.input.arrow import open_table, rows_of, struct_paths
from unmask.batch.input.cells import ColumnTypes
from unmask.batch.input.columns import DECISION, Columns, has_decision_columns, is_openai, is_set
from unmask.batch.input.files import MAX_LINE, KeyPath, Line, Shard, ending_of
from unmask.config.strict_json import MAX_NESTING, all_within, unique_keys
from unmask.errors import ParameterError

_DOCUMENT = re.compile(r"\s*(\[\s*(\{|$)|\{\s*$)")
MAX_HEADER_LINES = 32
Rows = Iterator[tuple[int, dict[str, Any], str | None]]  # a row's line, its fields, and why it cannot be read
_NO_QUOTING = "If quotes are part of the text, give --no-quoting"


@dataclass(frozen=True, slots=True)
class Record:
    """One row of the input."""

    number: int  # counted from 1 over all files, without headers and blank lines
    line: int  # where it starts in its file; in Parquet and Arrow, its number there
    fields: dict[str, Any]  # a row that cannot be read has none, or only its id
    fault: str | None = None  # why it cannot be read
    file: str | None = None  # its file's name, if the job has several
    structs: frozenset[KeyPath] = frozenset()  # its objects that come from Arrow structs

    @property
    def id(self) -> Any:
        given = self.fields.get("custom_id" if is_openai(self.fields) else "id")
        return given if is_set(given) else self.number

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")


def read_records(shards: Sequence[Shard], columns: Columns) -> Iterator[Record]:
    """Yields every row. A broken one has a `fault`, but a file whose rows cannot be told apart is refused."""
    numbers = count(1)
    for shard in shards:
        file = shard.name if len(shards) > 1 else None
        for line, fields, fault in _READERS[shard.format](shard, columns):
            if shard.partition and not fault:
                fields |= {name: value for name, value in shard.partition.items() if name not in fields}
            yield Record(next(numbers), line, fields, fault, file, shard.structs)


def _filled_lines(shard: Shard) -> Iterator[tuple[int, Line]]:
    return enumerate(line for line in shard.lines() if line.text.strip())


def _text(shard: Shard, columns: Columns) -> Rows:
    name = columns.prompt_column or "prompt"
    for index, line in _filled_lines(shard):
        text = line.text.rstrip(" \t\n")
        if not index and not shard.options.input_format:
            cells = re.split(r'"?[\t,;]"?', text.strip('"').casefold())
            if len(cells) > 1 and {each.casefold() for each in columns.needed} & set(cells):
                raise shard.unreadable(
                    f"its first line, {text[:200]!r}, looks like a table's header. "
                    "Give --input-format csv if it is one, or --input-format text"
                )
        yield line.number, {} if line.fault else {name: text}, line.fault


def _jsonl(shard: Shard, columns: Columns) -> Rows:
    for index, line in _filled_lines(shard):
        fields, fault = ({}, line.fault) if line.fault else _json_object(line.text)
        if not index and (_DOCUMENT.match(line.text) or _is_by_column(fields, columns)):
            raise shard.unreadable(
                "it is one JSON document, and JSON Lines has one whole object on each line. "
                'From pandas, use to_json(orient="records", lines=True)'
            )
        yield line.number, fields, fault


def _is_by_column(row: dict[str, Any], columns: Columns) -> bool:
    """Whether the line is a whole table, as pandas writes one by default: {column: {row's index: value}}."""
    if not row or not all(isinstance(value, dict) for value in row.values()):
        return False
    return any(name in row for name in columns.prompts) or all("0" in value for value in row.values())


def _json_object(text: str) -> tuple[dict[str, Any], str | None]:
    """The line's object, or why it has none."""
    try:
        value = _DECODER.decode(text.strip())
        if text.count("[") + text.count("{") > MAX_NESTING:
            all_within(value)
    except json.JSONDecodeError as error:
        return {}, f"the line is not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        return {}, f"the line is not valid JSON: {error}"
    except RecursionError:
        return {}, f"the line nests deeper than {MAX_NESTING} levels"
    if not isinstance(value, dict):
        return {}, f"the line must be a JSON object; got {reprlib.repr(value)}"
    return value, None


def _table(shard: Shard, columns: Columns) -> Rows:
    decoded = {*columns.prompts, *columns.params, "body"} if columns.legacy else None
    with open_table(shard) as (schema, batches):
        shard.structs = struct_paths(schema)
        for number, row in enumerate(chain.from_iterable(rows_of(batch, decoded) for batch in batches), 1):
            yield number, row, None


def _csv(shard: Shard, columns: Columns) -> Rows:
    """Reads a CSV or TSV. The first time, it makes a pass to learn the types of the columns that hold data."""
    if shard.types is None:
        types, others = ColumnTypes(), {*columns.prompts, *columns.params, *(DECISION if columns.prompts else ())}
        for _, fields, _ in () if columns.legacy else _delimited(shard, columns):
            for name, cell in fields.items():
                if isinstance(cell, str) and name not in others:
                    types.learn(name, cell)
        shard.types = types
    read = shard.types.read
    for line, fields, fault in _delimited(shard, columns):
        yield line, {name: read(name, cell) if isinstance(cell, str) else cell for name, cell in fields.items()}, fault


def _delimited(shard: Shard, columns: Columns) -> Rows:
    """Reads CSV and TSV with the csv module, which unlike Arrow's reader tells the line of each row."""
    lines = dropwhile(lambda line: not line.text.strip(",; \t\n") or line.text.startswith("sep="), shard.lines())
    if not (head := list(islice(lines, MAX_HEADER_LINES))):
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    dialect = _dialect(shard, columns, head)
    delimiter, rows = dialect["delimiter"], _split(shard, chain(head, lines), dialect)
    _, header, fault = next(rows)
    if fault:
        raise shard.unreadable(f"in the header, on line {head[0].number}: {fault}")
    names = [name or f"column_{index}" for index, name in enumerate(_spelled(header, columns), 1)]
    shard.check_names(names)
    may_be_unquoted = delimiter == "\t" and shard.options.quoting is None and '"' not in head[0].text
    for taken, cells, fault in rows:
        if may_be_unquoted and not fault:
            _check_quotes(shard, taken, len(names))
        if len(names) == len(taken) == 1 < len(cells) and not taken[0].text.startswith('"'):
            cells = [taken[0].text.removesuffix("\n")]  # with one column, a delimiter is text
        if not fault and len(cells) != len(names):
            counts = f"the row has {len(cells)} cells and the header has {len(names)}"
            fault = f"{counts}; put double quotes around a cell that holds {delimiter!r} or a line break"
        if cells == header and len(header) > 1:  # joined files repeat the header
            continue
        if not fault:
            try:
                named = zip(names, header, cells, strict=True)
                fields = {name: columns.read_cell(name, cell) for name, title, cell in named if title or cell}
            except ParameterError as error:
                fault = str(error)
        if fault:  # cells may have slipped into other columns, but the first one has not
            placed = zip(names, cells if len(cells) == len(names) else cells[:1], strict=False)
            fields = {name: cell.strip() or None for name, cell in placed if name == "id"}
        yield taken[0].number, fields, fault


def _dialect(shard: Shard, columns: Columns, head: list[Line]) -> dict[str, Any]:
    """The csv module's settings for a file. The delimiter is one under which the header has a needed column."""
    wanted = [name for name in columns.needed if name not in shard.partition]
    outside_quotes = re.sub(r'"[^"]*("|$)', '""', head[0].text)
    headers = []
    for delimiter in shard.options.delimiter or ("\t,;|" if ending_of(shard.path) == ".tsv" else ",;\t|"):
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": f"{delimiter} " in outside_quotes,  # typed by hand, with a space after each
            "quoting": csv.QUOTE_NONE if shard.options.quoting is False else csv.QUOTE_MINIMAL,
        }
        found = _spelled(next(csv.reader((line.text[: 2**16] for line in head), **dialect)), columns)
        if {*wanted, *_titles(columns)} & set(found) or has_decision_columns(found) or (columns.legacy and not wanted):
            return dialect
        headers.append((len(found), dialect))
    if not wanted:  # the template takes the row as a whole
        return max(headers, key=lambda header: header[0])[1]
    raise shard.unreadable(
        f"the header, on line {head[0].number}, has no column {wanted[0]!r}: it is {head[0].text.strip()[:200]!r}. "
        "Start the file with the header, and see --prompt-column, --template and --delimiter"
    )


def _titles(columns: Columns) -> frozenset[str]:
    """The columns that the template names as in `row["Review Text"]`."""
    return frozenset() if columns.template is None or columns.legacy else columns.jinja().titles


def _spelled(header: list[str], columns: Columns) -> list[str]:
    """The columns' names, with those that the job knows in its own spelling: "Max Tokens" is `max_tokens`."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    titles = _titles(columns)
    known = (*titles, "id", *(("prompt", "messages") if columns.knows_names else ()), *columns.params, *columns.needed)
    spellings = {letters(name): name for name in known}
    names = [cell.strip() for cell in header]
    respelled = [name if name in titles else spellings.get(letters(name), name) for name in names]
    return [name if other in names else other for name, other in zip(names, respelled, strict=True)]


def _split(
    shard: Shard, lines: Iterator[Line], dialect: dict[str, Any]
) -> Iterator[tuple[list[Line], list[str], str | None]]:
    """The lines, cells and fault of each row that is not blank."""
    taken: list[Line] = []

    def take(line: Line) -> str:
        taken.append(line)
        return line.text

    reader = csv.reader(map(take, lines), strict=True, **dialect)
    while True:
        taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            cause = f'its quotes do not pair up ({error}); write a quote inside a quoted cell as "". {_NO_QUOTING}'
            if len(taken) > 1 or taken[0].text.count('"') % 2:  # nothing says where the next row starts
                raise shard.unreadable(f"in the row that starts on line {taken[0].number}, {cause}") from None
            before_quotes = taken[0].text.partition('"')[0].split(dialect["delimiter"])[:-1]
            yield taken, before_quotes, f"the row cannot be read: {cause}"
        else:
            fault = next((line.fault for line in taken if line.fault), None)
            if fault or any(cell.strip() for cell in cells):
                yield taken, cells, fault


def _check_quotes(shard: Shard, taken: list[Line], width: int) -> None:
    """Refuses a TSV row whose quotes could either enclose a cell or be text. Programs write both kinds."""
    plain = [line.text.split("\t") for line in taken if line.text.strip()]
    quoted = [cell for cell in plain[0] if cell.startswith('"')]
    whole = [len(cells) == width for cells in plain]
    hides_a_row = width > 1 and whole[0] and any(whole[1:])
    if not quoted or not (hides_a_row or (all(whole) and not any('""' in line.text for line in taken))):
        return
    doubt = f"on line {taken[0].number}, the quotes of {quoted[0].strip()[:60]!r} may enclose a cell or be text"
    raise shard.unreadable(f"{doubt}. If they enclose it, as in a file from Excel, give --quoting. {_NO_QUOTING}")


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)
_READERS = {"jsonl": _jsonl, "parquet": _table, "arrow": _table, "csv": _csv, "text": _text}
