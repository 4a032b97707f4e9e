"""What the columns of a plain row mean, and the types that their values lose in tables."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_origin

from unmask.options import options_of
from unmask.sampler.params import SamplingParams

SETTINGS = {option.name: option.kind for option in options_of(SamplingParams)}
TEMPLATE = ("tools", "chat_template_kwargs")
KNOWN = frozenset({"id", "prompt", "messages", *TEMPLATE, *SETTINGS})


def is_openai(fields: Mapping[str, Any]) -> bool:
    """Whether a row is an OpenAI Batch line. A table of web pages also has `url` and `body`."""
    return "custom_id" in fields and ("body" in fields or "url" in fields)


def prompt_columns(prompt_column: str | None) -> tuple[str, ...]:
    return (prompt_column,) if prompt_column else ("prompt", "messages")


def is_carried(name: str, prompt_column: str | None) -> bool:
    """Whether a column only passes through to the output."""
    return name not in SETTINGS and name not in ("id", *TEMPLATE, *prompt_columns(prompt_column))


def is_set(value: Any) -> bool:
    """Tables fill the cells that a row does not use with null or NaN."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def settings_of(fields: Mapping[str, Any], prompt_column: str | None) -> dict[str, Any]:
    """A row's own decoding settings. An integer column that has gaps is often stored as floats."""
    return {
        name: int(value) if SETTINGS[name] is int and isinstance(value, float) and _is_exact(value) else value
        for name, value in fields.items()
        if name in SETTINGS and name != prompt_column and is_set(value)
    }


def from_cell(name: str, text: str, prompt_column: str) -> Any:
    """A CSV cell's value. One that does not parse stays text, and is refused by name when its row runs."""
    if name not in KNOWN or (name in ("prompt", prompt_column) and name != "messages"):
        return text or None
    kind = SETTINGS.get(name)
    if name == "id" or kind is str or get_origin(kind) is Literal:
        return text.strip() or None
    if kind == Sequence[str] and not text.lstrip().startswith('["'):
        return text or None
    if not text.strip():
        return None
    for parse in {int: (int, float), float: (float,)}.get(kind, (json.loads,)):
        try:
            return parse(text.lower() if kind is bool else text)
        except (ValueError, RecursionError):
            continue
    return text


def _is_exact(number: float) -> bool:
    return number.is_integer() and abs(number) <= 2**53
