"""What the columns of a plain row mean, and the types that their values lose in tables."""

import json
import math
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, get_origin

from unmask.errors import ParameterError
from unmask.options import options_of
from unmask.sampler.params import SamplingParams

SETTINGS = {option.name: option.kind for option in options_of(SamplingParams)}
TEMPLATE = ("tools", "chat_template_kwargs")
FORM = {"response_format": Mapping[str, Any], "tool_choice": object, "parallel_tool_calls": bool}  # as in a chat's body
KNOWN = frozenset({"id", "prompt", "messages", *TEMPLATE, *FORM, *SETTINGS})
_KINDS = SETTINGS | FORM
DECISION = ("state", "questions", "instructions", "images", "preset")
DECISION_URL = "/v1/systemone"
DECISION_SETTINGS = ("seed", "thinking", "cache_salt")  # those of SETTINGS that a decision has too
_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1.000 is one in some countries, and a thousand in others


def has_decision_columns(names: Collection[str]) -> bool:
    """With no state or images beside it, a `questions` column more likely holds prompts."""
    return "questions" in names and ("state" in names or "images" in names)


def is_decision(fields: Mapping[str, Any], prompt_column: str | None) -> bool:
    """A row that has a prompt is not a decision; its `questions` are only copied to the output."""
    return has_decision_columns(fields) and not any(is_set(fields.get(name)) for name in prompt_columns(prompt_column))


def is_openai(fields: Mapping[str, Any]) -> bool:
    """Whether a row is an OpenAI Batch line. A table of web pages also has `url` and `body`."""
    return "custom_id" in fields and ("body" in fields or "url" in fields)


def prompt_columns(prompt_column: str | None) -> tuple[str, ...]:
    return (prompt_column,) if prompt_column else ("prompt", "messages")


def is_carried(name: str, prompt_column: str | None) -> bool:
    """Whether a column only passes through to the output."""
    return name not in _KINDS and name not in ("id", *TEMPLATE, *prompt_columns(prompt_column))


def is_set(value: Any) -> bool:
    """Tables fill the cells that a row does not use with null or NaN."""
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """At an object's top level, a null is the same as a missing key. Deeper nulls may be meant, so they stay."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def prompt_of(fields: Mapping[str, Any], prompt_column: str | None, chat: bool) -> tuple[Any, bool]:
    """A row's prompt, and whether it is a conversation. With `chat`, text becomes a user's turn."""
    columns = prompt_columns(prompt_column)
    given = [name for name in columns if is_set(fields.get(name))]
    if len(given) != 1:
        problem = "both a prompt and messages; keep one" if given else f"no {' or '.join(map(repr, columns))}"
        raise ParameterError("prompt", f"the row has {problem}")
    value = fields[given[0]]
    if given == ["messages"] or (isinstance(value, list) and value and isinstance(value[0], dict)):
        return list(map(without_nulls, value)) if isinstance(value, list) else value, True
    if not (chat and value):
        return value, False
    if not isinstance(value, str):
        raise ParameterError("prompt", f"with --chat, a prompt must be text; got {reprlib.repr(value)}")
    return [{"role": "user", "content": value}], True


def settings_of(
    fields: Mapping[str, Any], prompt_column: str | None, kinds: Collection[str] = SETTINGS
) -> dict[str, Any]:
    """A row's own decoding settings, or its values of other `kinds`."""
    typed = {name: _typed(name, value) for name, value in fields.items() if name in kinds and name != prompt_column}
    return {name: value for name, value in typed.items() if is_set(value)}


def from_cell(name: str, text: str, prompt_column: str) -> Any:
    """A CSV cell's value. One that does not parse stays text, and is refused by name when its row runs."""
    if name not in KNOWN or (name in ("prompt", prompt_column) and name != "messages"):
        return text or None
    kind = _KINDS.get(name)
    if name == "id" or kind is str or get_origin(kind) is Literal:
        return text.strip() or None
    if kind == Sequence[str] and not text.lstrip().startswith('["'):
        return text or None
    if not text.strip():
        return None
    if kind is int and _GROUPED.fullmatch(text.strip()):
        return text
    if kind is float and not _GROUPED.fullmatch(text.strip()) and re.fullmatch(r"\s*[0-9]+,[0-9]+\s*", text):
        text = text.replace(",", ".")
    parsers: list[Any] = [int, float] if kind is int else [float] if kind is float else [json.loads]
    for parse in parsers:
        try:
            return parse(text.lower() if kind is bool else text)
        except (ValueError, RecursionError):
            continue
    return text


def _typed(name: str, value: Any) -> Any:
    """Converted tables hold numbers and objects as text, and an integer column that has gaps as floats."""
    kind = _KINDS[name]
    if isinstance(value, str) and (kind in (int, float, bool, object) or get_origin(kind) is Mapping):
        value = from_cell(name, value, "prompt")
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if whole and kind is int else value
