"""A first pass over the input: it finds what is wrong with the file before any work starts."""

import hashlib
import reprlib
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from unmask.batch.columns import (
    DECISION,
    DECISION_URL,
    FORM,
    SETTINGS,
    is_carried,
    is_decision,
    is_openai,
    is_set,
    prompt_columns,
)
from unmask.batch.readers import Format, Record, read_records, unreadable

MAX_NAMED = 20  # columns in a message


@dataclass(frozen=True, slots=True)
class Survey:
    rows: int
    openai: bool  # the first readable row is an OpenAI Batch line, so unreadable ones are reported in that shape
    repeats: int  # rows with the id of an earlier one
    decisions: int
    models: set[str | None]  # a few of the names in OpenAI Batch lines; None stands for rows that need none
    notes: list[str]  # for the user


def id_of(record: Record) -> Any:
    given = record.fields.get("custom_id" if is_openai(record.fields) else "id")
    return given if is_set(given) else record.number


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def survey(path: Path, format: Format, prompt_column: str | None) -> Survey:
    hashes = array("q")  # of the ids: eight bytes a row
    columns: dict[str, None] = {}
    first: Record | None = None
    openai: bool | None = None
    broken: Record | None = None
    models: set[str | None] = set()
    wanted, decisions, faults = prompt_columns(prompt_column), 0, 0
    for record in read_records(path, format, prompt_column):
        first = first or record
        hashes.append(hash(str(id_of(record))))
        batch_line, decision = is_openai(record.fields), is_decision(record.fields, prompt_column)
        decisions += record.fields.get("url") == DECISION_URL if batch_line else decision
        if record.fault:
            broken, faults = broken or record, faults + 1
        elif len(models) < MAX_NAMED:
            models.add(_model_of(record))
        if openai is None and (batch_line or decision or any(name in record.fields for name in wanted)):
            openai = batch_line
        if not batch_line and len(columns) < 10 * MAX_NAMED:
            columns |= dict.fromkeys(name for name in record.fields if not (decision and name in DECISION))
    if first is None:
        raise unreadable(path, "it has no rows")
    if openai is None and columns:
        found = f"no row has {' or '.join(map(repr, wanted))}; the columns are {_named(list(columns))}"
        raise unreadable(path, f"{found}. Name the one that holds the prompts with --prompt-column")
    if openai is None:
        raise unreadable(path, f"no row can be read as {format}. On line {first.line}, {first.fault or 'it is empty'}")
    notes = []
    if broken:  # say so before the run, since a job cannot resume once its input is mended
        notes.append(f"rows that cannot be read: {faults:,}. On line {broken.line}, {broken.fault}")
    if settings := [name for name in columns if name in SETTINGS | FORM and name != prompt_column]:
        notes.append(f"columns that set decoding parameters: {_named(settings)}")
    if carried := [name for name in columns if is_carried(name, prompt_column)]:
        notes.append(f"columns that are only copied to the output: {_named(carried)}")
    is_repeat = np.ones(len(hashes), bool)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    if repeats := int(is_repeat.sum()):
        earliest = hashes[is_repeat.argmax()]
        same = (record for record in read_records(path, format, prompt_column) if hashes[record.number - 1] == earliest)
        one, other = next(same), next(same)
        example = f"{reprlib.repr(id_of(one))} on lines {one.line} and {other.line}"
        notes.append(f"repeated ids: {repeats:,}, such as {example}. Each row is answered, and `row` tells them apart")
    return Survey(len(hashes), openai, repeats, decisions, models, notes)


def _model_of(record: Record) -> str | None:
    """The model that an OpenAI Batch line asks for. None for a decision, which may name any."""
    fields = record.fields
    body = fields.get("body") if is_openai(fields) and fields.get("url") != DECISION_URL else None
    return name if isinstance(body, dict) and isinstance(name := body.get("model"), str) else None


def _named(names: list[str]) -> str:
    return ", ".join(map(reprlib.repr, names[:MAX_NAMED])) + (", and more" if len(names) > MAX_NAMED else "")
