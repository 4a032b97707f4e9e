"""Gives a setting back the type that it lost in a table."""

import ast
import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal, get_origin

from unmask.errors import ParameterError

_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1.000 is one in some countries, and a thousand in others
_LIST = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)  # unlike a stop string such as [END]
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def from_cell(text: str, kind: Any) -> Any:
    """A cell's value. One that does not parse stays text, and is refused by name when its row runs."""
    if kind is str or get_origin(kind) is Literal:
        return text.strip() or None
    if kind == Sequence[str]:
        return _strings(text.strip()) if _LIST.fullmatch(text) else text or None
    if not text.strip():
        return None
    if kind is int and _GROUPED.fullmatch(text.strip()):
        return text
    if kind is float and not _GROUPED.fullmatch(text.strip()) and re.fullmatch(r"\s*[0-9]+,[0-9]+\s*", text):
        text = text.replace(",", ".")
    parsers: list[Any] = [int, float] if kind is int else [float] if kind is float else [json.loads]
    for parse in parsers:
        with suppress(ValueError, RecursionError):
            return parse(text.lower() if kind is bool else text)
    return text


def typed(value: Any, kind: Any) -> Any:
    """Converted tables hold numbers and objects as text, and an integer column that has gaps as floats."""
    if isinstance(value, Decimal):
        return int(value) if kind is int and value == int(value) else float(value)
    if isinstance(value, str) and (kind in (int, float, bool, object) or get_origin(kind) is Mapping):
        value = from_cell(value, kind)
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if whole and kind is int else value


def prompt_from_cell(name: str, text: str) -> Any:
    """Text, unless the whole cell is a list of messages."""
    return conversation(name, text) if _CONVERSATION.fullmatch(text) else text or None


def conversation(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ParameterError(
            name,
            f"a conversation is a list of messages, and {name} is not JSON: {reprlib.repr(text)}. "
            "From pandas, write the column with json.dumps",
        ) from None


def _strings(text: str) -> Any:
    """A list in JSON, or as pandas writes one."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        # NumPy writes ['a' 'b'], which Python would read as one string.
        if repr(value := ast.literal_eval(text)).replace(" ", "") == text.replace(" ", ""):
            return value
    raise ParameterError("input", f'the list {reprlib.repr(text)} is not JSON; write it as ["a", "b"]')
