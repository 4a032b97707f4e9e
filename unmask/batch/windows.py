"""Puts rows that share a prefix next to each other, so that its pages are still cached when they run."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from unmask.batch.columns import Columns, is_openai
from unmask.batch.readers import Record
from unmask.errors import ParameterError

T = TypeVar("T")
MAX_ROWS = 8192
MAX_CHARACTERS = 2**26
MIN_PROMPT = 128  # characters; a shorter prompt has too little to share, and keeps its order


def windows(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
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
    """Each window in the order of its prompts, which walks their tree of prefixes depth first."""
    keyed = ((_key(record.fields, columns), record.number, record) for record in records)
    for window in windows(keyed, lambda entry: len(entry[0]) + _size(entry[2].fields)):
        yield [record for _, _, record in sorted(window)]


def _key(fields: dict[str, Any], columns: Columns) -> str:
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


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 32
