"""Reads CSV and TSV with the csv module, which unlike Arrow's reader tells the line of each row."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from unmask.batch.columns import Columns, has_decision_columns
from unmask.batch.shards import MAX_LINE, Line, Shard, ending_of
from unmask.config.strict_json import most_repeated
from unmask.errors import ParameterError

MAX_HEADER_LINES = 32
Rows = Iterator[tuple[int, dict[str, Any], str | None]]  # a row's line, its fields, and why it cannot be read
_NO_QUOTING = "If quotes are part of the text, give --no-quoting"


def read_delimited(shard: Shard, columns: Columns) -> Rows:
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
    check_names(shard, names)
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


def check_names(shard: Shard, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise shard.unreadable(f"it has two columns named {most_repeated(names)}")


def _dialect(shard: Shard, columns: Columns, head: list[Line]) -> dict[str, Any]:
    """The delimiter is the one under which the header has a column that the job needs."""
    wanted = columns.prompts or sorted(columns.jinja.columns)
    outside_quotes = re.sub(r'"[^"]*("|$)', '""', head[0].text)
    for delimiter in shard.options.delimiter or ("\t,;|" if ending_of(shard.path) == ".tsv" else ",;\t|"):
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": f"{delimiter} " in outside_quotes,  # typed by hand, with a space after each
            "quoting": csv.QUOTE_NONE if shard.options.quoting is False else csv.QUOTE_MINIMAL,
        }
        found = _spelled(next(csv.reader((line.text[: 2**16] for line in head), **dialect)), columns)
        if not wanted or set(wanted) & set(found) or has_decision_columns(found):
            return dialect
    raise shard.unreadable(
        f"the header, on line {head[0].number}, has no column {wanted[0]!r}: it is {head[0].text.strip()[:200]!r}. "
        "Start the file with the header, and see --prompt-column, --template and --delimiter"
    )


def _spelled(header: list[str], columns: Columns) -> list[str]:
    """A spreadsheet's "Max Tokens" is `max_tokens`."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    wanted = columns.prompts or sorted(columns.jinja.columns)
    spellings = {letters(name): name for name in ("id", "prompt", "messages", *columns.params, *wanted)}
    names = [cell.strip() for cell in header]
    return [name if (known := spellings.get(letters(name), name)) in names else known for name in names]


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
    """Some programs quote the cells of a TSV and others do not, so a row may have two readings."""
    plain = [line.text.split("\t") for line in taken if line.text.strip()]
    quoted = [cell for cell in plain[0] if cell.startswith('"')]
    whole = [len(cells) == width for cells in plain]
    hides_a_row = width > 1 and whole[0] and any(whole[1:])
    if not quoted or not (hides_a_row or (all(whole) and not any('""' in line.text for line in taken))):
        return
    doubt = f"on line {taken[0].number}, the quotes of {quoted[0].strip()[:60]!r} may enclose a cell or be text"
    raise shard.unreadable(f"{doubt}. If they enclose it, as in a file from Excel, give --quoting. {_NO_QUOTING}")
