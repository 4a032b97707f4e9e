"""Gives types to values that are stored as text: a CSV's cells, and the names of partition folders.

A column has a type only if all its cells do, so one "42" among other texts stays text.
"""

import re
from collections.abc import Callable
from typing import Any

from unmask.config.strict_json import all_within, read_json
from unmask.errors import ParameterError

Parser = Callable[[str], Any]  # it returns None for text that is not of its type
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
# A code such as 007 or +44 is not a number, and neither is one with more digits than its type holds.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]{1,2})?|nan|NaN|-?inf")


class Cell(str):
    """A cell's text, which is what a line of output copies. Templates and tables take its `value`."""

    value: Any


class _WrittenFloat(float):
    """A number that prints as it was written, so that 1.50 keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def value_of(value: Any) -> Any:
    return value.value if isinstance(value, Cell) else value


def as_integer(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) and abs(int(text)) < 2**63 else None


def _as_float(text: str) -> float | None:
    return _WrittenFloat(text) if _FLOAT.fullmatch(text) else None


def _as_json(text: str) -> Any:
    """A list or an object."""
    try:
        return all_within(read_json("cell", text))[0] if text.startswith(("[", "{")) else None
    except (ParameterError, RecursionError):
        return None


class ColumnTypes:
    """Learns each column's type from all its cells, and then reads them."""

    def __init__(self) -> None:
        self._parsers: dict[str, list[Parser]] = {}  # those that fit every cell so far

    def learn(self, name: str, text: str) -> None:
        if name not in self._parsers:
            self._parsers[name] = [as_integer] if name == "id" else [as_integer, _as_float, _BOOLEANS.get, _as_json]
        if self._parsers[name] and (text := text.strip()):
            self._parsers[name] = [parse for parse in self._parsers[name] if parse(text) is not None]

    def read(self, name: str, text: str) -> str:
        """A `Cell`, or the same text if the column holds text."""
        if not (parsers := self._parsers.get(name)) or not text.strip():
            return text
        cell = Cell(text)
        cell.value = parsers[0](text.strip())
        return cell
