"""The job's two passes over its input: one finds what is wrong with the files, and one orders the rows to run."""

import reprlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from unmask.batch.input.columns import DECISION, DECISION_URL, PARAMS, SCHEMAS, TEMPLATE, Columns, is_openai
from unmask.batch.input.files import KeyPath, Shard, unreadable
from unmask.batch.input.readers import Record, read_records
from unmask.batch.output.lines import id_hash
from unmask.errors import ParameterError

T = TypeVar("T")
MAX_ROWS = 8192  # in a window
MAX_CHARACTERS = 2**26  # in a window
MIN_PROMPT = 128  # characters; a shorter prompt has too little to share, and keeps its order
MAX_NAMED = 20  # columns in a message
MAX_COLUMNS = 2**14  # column names kept for a file, since each line of JSON may bring new ones


@dataclass(slots=True)
class _Seen:
    """What one file holds."""

    shard: Shard
    first: str  # what to say of its first row, if no row is usable
    names: dict[str, None] = field(default_factory=dict)  # the columns of its plain rows
    openai: bool | None = None  # whether its first usable row is an OpenAI Batch line; None if no row is usable
    failure: str | None = None  # why the template failed on a row before that one
    orders: dict[KeyPath, tuple[str, ...]] = field(
        default_factory=dict
    )  # for each property, its first list of siblings


class Survey:
    """Reads every row once, and keeps what the job must know of them."""

    def __init__(self, shards: Sequence[Shard], columns: Columns) -> None:
        self.shards, self.columns = shards, columns
        self.ids = array("q")  # the hash of each row's id, which takes eight bytes
        self.decisions = 0
        self.has_forms = False  # whether any row may bring a grammar
        self.models: set[str | None] = set()  # a few of the names in OpenAI Batch lines; None stands for other rows
        self._schemas = [] if columns.legacy else ["body", *sorted(SCHEMAS & columns.params)]  # where schemas can be
        files: dict[str | None, _Seen] = {}
        by_name, broken, faults = {shard.name: shard for shard in shards}, None, 0
        unnamed: list[int] = []  # broken rows, whose number stands in for an id that could not be read
        for record in read_records(shards, columns):
            if record.file not in files:
                first = f"On line {record.line}, {record.fault or 'it is empty'}"
                files[record.file] = _Seen(by_name[record.file] if record.file else shards[0], first)
            self.ids.append(id_hash(record.id))
            if record.fault:
                broken, faults = broken or record, faults + 1
                unnamed += [record.number] * (not record.fields)
            else:
                self._look_at(record, files[record.file])
        self.rows = len(self.ids)
        if not self.rows:
            raise unreadable(", ".join(shards[0].options.input), "it has no rows")
        self.notes = [note for shard in shards for note in shard.notes][:MAX_NAMED]  # for the user
        if len(shards) > 1:
            self.notes.append(f"{self.rows:,} rows in {len(shards):,} files")
        if broken:  # say so before the run, since a job cannot resume once its input is mended
            self.notes.append(f"rows that cannot be read: {faults:,}. On {broken.place}, {broken.fault}")
        self._check_columns({name: None for seen in files.values() for name in seen.names})
        first_file = next(iter(files.values()))
        for seen in files.values():
            _check_prompts(seen, columns)
            _check_agreement(first_file, seen)
        self.openai = bool(first_file.openai)  # then rows that cannot be read are reported in OpenAI's Batch format
        self.repeats, self.first_repeat = _repeats(self.ids, unnamed, shards, columns)

    def _look_at(self, record: Record, seen: _Seen) -> None:
        columns, fields = self.columns, record.fields
        batch_line, decision = is_openai(fields), columns.is_decision(fields)
        self.decisions += fields.get("url") == DECISION_URL if batch_line else decision
        self.has_forms = self.has_forms or columns.may_have_form(fields)
        if (batch_line or decision) and (columns.template is not None or columns.system is not None):
            kind = "an OpenAI Batch line" if batch_line else "a decision"
            raise ParameterError("template", f"--template and --system are for plain rows; {record.place} is {kind}")
        if len(self.models) < MAX_NAMED:
            self.models.add(_model_of(record))
        if seen.openai is None and (batch_line or decision or _has_prompt(record, columns, seen)):
            seen.openai = batch_line
        for name in self._schemas if record.structs else ():
            if name in fields and (batch_line or name != "body"):
                _check_order(fields[name], (name,), seen)
        if not batch_line and len(seen.names) < MAX_COLUMNS and not seen.names.keys() >= fields.keys():
            seen.names |= dict.fromkeys(name for name in fields if not (decision and name in DECISION))

    def _check_columns(self, names: Collection[str]) -> None:
        """Refuses flags that name a column which no row has, and notes what each column does."""
        columns, note = self.columns, self.notes.append
        if names and columns.template is not None and (missing := sorted(columns.jinja().columns - set(names))):
            raise ParameterError("template", f"--template uses {_named(missing)}, and the columns are {_named(names)}")
        if absent := [name for name in columns.param_columns if name not in names]:
            raise ParameterError("input", f"--param-columns has {_named(absent)}, and the columns are {_named(names)}")
        if settings := [name for name in names if name in columns.params and name not in TEMPLATE]:
            note(f"columns that set decoding parameters, unless --no-row-params is given: {_named(settings)}")
        if columns.row_params is None and (data := [name for name in names if name in PARAMS - columns.params]):
            note(f"columns that are data, and set no parameter unless --param-columns names them: {_named(data)}")
        used = columns.jinja().columns | columns.jinja().titles if columns.template is not None else ()
        if carried := [name for name in names if columns.is_carried(name) and name not in used]:
            note(f"columns that are only copied to the output: {_named(carried)}")


def _check_order(value: Any, path: KeyPath, seen: _Seen) -> None:
    """Refuses schemas that are stored as structs, if one row's properties may have been put in another row's order.

    The model writes the properties in their order.
    """
    for item in value if isinstance(value, list) else ():
        _check_order(item, path, seen)
    for key, item in value.items() if isinstance(value, dict) and path in seen.shard.structs else ():
        if path[-1] == "properties" and seen.orders.setdefault((*path, key), tuple(value)) != tuple(value):
            raise seen.shard.unreadable(
                f"the column {path[0]!r} holds different schemas as one struct, which loses the order of each row's "
                "properties. Store that column as JSON text, as json.dumps gives it"
            )
        _check_order(item, (*path, key), seen)


def _has_prompt(record: Record, columns: Columns, seen: _Seen) -> bool:
    if columns.template is None:
        return any(name in record.fields for name in columns.prompts)
    try:
        columns.source_of(record.fields)
    except ParameterError as error:
        seen.failure = seen.failure or f"On line {record.line}, {error}"
        return False
    return True


def _check_prompts(seen: _Seen, columns: Columns) -> None:
    if seen.openai is not None:
        return
    if seen.failure:
        cause = f"no row fits --template. {seen.failure}. The columns are {_named(seen.names)}"
    elif seen.names:
        found = f"no row has {' or '.join(map(repr, columns.prompts))}; the columns are {_named(seen.names)}"
        cause = f"{found}. Name the one that holds the prompts with --prompt-column, or give a --template"
    else:
        cause = f"no row can be read as {seen.shard.format} (see --input-format). {seen.first}"
    raise seen.shard.unreadable(cause)


def _check_agreement(one: _Seen, other: _Seen) -> None:
    """Refuses two files of which only one has OpenAI Batch lines, or ids. Any other column may be missing from one."""
    if one.openai != other.openai:
        what, has = "OpenAI Batch lines", one.openai
    elif ("id" in one.names) != ("id" in other.names):
        what, has = "the column 'id'", "id" in one.names
    else:
        return
    having, lacking = (one, other) if has else (other, one)
    raise ParameterError("input", f"shards disagree: {having.shard.name} has {what}, and {lacking.shard.name} does not")


def _repeats(
    ids: Sequence[int], unnamed: list[int], shards: Sequence[Shard], columns: Columns
) -> tuple[int, str | None]:
    """How many rows repeat an earlier id, and where the first pair is. Rows in `unnamed` have no id."""
    ordered = np.sort(ids)
    if not (ordered[1:] == ordered[:-1]).any():  # the usual case, which takes far less memory than the search below
        return 0, None
    is_repeat = np.ones(len(ids), bool)
    is_repeat[np.array(unnamed, int) - 1] = False
    named = np.flatnonzero(is_repeat)
    is_repeat[named[np.unique(np.asarray(ids)[named], return_index=True)[1]]] = False
    if not is_repeat.any():
        return 0, None
    earliest = ids[int(is_repeat.argmax())]
    same = (record for record in read_records(shards, columns) if ids[record.number - 1] == earliest)
    one, other = islice((record for record in same if record.fields), 2)
    places = f"{one.place} and {other.place}" if one.file else f"lines {one.line} and {other.line}"
    return int(is_repeat.sum()), f"{reprlib.repr(one.id)} on {places}"


def _model_of(record: Record) -> str | None:
    """The model that an OpenAI Batch line asks for. None for a decision, which may name any."""
    fields = record.fields
    body = fields.get("body") if is_openai(fields) and fields.get("url") != DECISION_URL else None
    return name if isinstance(body, dict) and isinstance(name := body.get("model"), str) else None


def _named(names: Collection[str]) -> str:
    return ", ".join(map(reprlib.repr, list(names)[:MAX_NAMED])) + (", and more" if len(names) > MAX_NAMED else "")


def windows(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Splits items into lists that are small enough to hold in memory."""
    window: list[T] = []
    total = 0
    for item in items:
        window.append(item)
        total += size(item)
        if len(window) == MAX_ROWS or total >= MAX_CHARACTERS:
            yield window
            window, total = [], 0
    if window:
        yield window


def by_prefix(records: Iterable[Record], columns: Columns) -> Iterator[list[Record]]:
    """Sorts each window of rows by prompt, so that a shared prefix is still cached when the next row needs it."""
    keyed = ((_key(record.fields, columns), record.number, record) for record in records)
    for window in windows(keyed, lambda entry: len(entry[0]) + size_of(entry[2].fields)):
        yield [record for _, _, record in sorted(window)]


def _key(fields: dict[str, Any], columns: Columns) -> str:
    """The text by which a row is sorted."""
    if is_openai(fields):
        fields = fields["body"] if isinstance(fields.get("body"), dict) else {}
        prompt = fields.get("messages") or fields.get("prompt") or fields.get("state")
        prompt = prompt or [fields.get("instructions"), fields.get("input")]  # a line for /v1/responses
    else:
        try:
            prompt = fields.get("state") if columns.is_decision(fields) else columns.source_of(fields)
        except ParameterError:  # it fails again when it runs
            return ""
    text = prompt if isinstance(prompt, str) else repr(prompt)
    if tools := fields.get("tools"):  # chat templates show them first
        text = f"{tools!r}{text}"
    return text if len(text) >= MIN_PROMPT else ""


def size_of(value: Any) -> int:
    """Roughly the characters that a value holds."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 32
