"""How a template sees and prints a row's values. Text is printed as it is, and lists and objects as JSON."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NoReturn

from unmask.config.strict_json import read_json

_BRACKETED = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)


class _List(list[Any]):
    def __str__(self) -> str:  # filters such as `upper` and `format` call this
        return to_json(self)


class _Object(dict[Any, Any]):
    def __str__(self) -> str:
        return to_json(self)


class _Bracketed(str):
    """Text that looks like a list or an object. A template that takes it for one would get its letters."""

    column: str

    def __iter__(self) -> NoReturn:
        raise ValueError(
            f"the column {self.column!r} holds text, {reprlib.repr(str(self))}, and not a list or an object. If it is "
            "JSON, read it with the filter `fromjson`. From pandas, write the column with json.dumps"
        )

    def __getitem__(self, key: Any) -> str:
        return super().__getitem__(key) if isinstance(key, slice) else self.__iter__()


def for_template(cells: Mapping[str, Any]) -> dict[str, Any]:
    return _Object({name: _wrapped(value, name) for name, value in cells.items()})


def _wrapped(value: Any, column: str) -> Any:
    if isinstance(value, str) and _BRACKETED.fullmatch(value):
        value = _Bracketed(value)
        value.column = column
    elif isinstance(value, list):
        value = _List(_wrapped(item, column) for item in value)
    elif isinstance(value, dict):
        value = _Object({key: _wrapped(item, column) for key, item in value.items()})
    return value


def printed(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return to_json(value) if isinstance(value, Iterable) and not isinstance(value, str) else str(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """As in chat templates. Jinja's own filter escapes the text for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, bytes) else printed(value)


def from_json(value: Any) -> Any:
    """Parses JSON text. Any other value is returned as it is, so that one template serves every format."""
    if not isinstance(value, str):
        return value
    column = value.column if isinstance(value, _Bracketed) else reprlib.repr(value)
    return _wrapped(read_json(column, value), column)


def _length(value: Any) -> int:
    """Refuses to count the letters of text that looks like a list."""
    return len(list(value) if isinstance(value, _Bracketed) and value.lstrip().startswith("[") else value)


FILTERS = {"tojson": to_json, "fromjson": from_json, "length": _length, "count": _length}
