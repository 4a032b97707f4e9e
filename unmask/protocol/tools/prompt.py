"""Writes tools, calls and results into a conversation's text, for a chat template that would leave them out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from unmask.engine.inputs.messages import call_arguments
from unmask.protocol.errors import Json

INSTRUCTION = 'Reply with a call to one of these functions, as {"function": ..., "arguments": {...}}.'


def with_tools_as_text(messages: Sequence[Any], tools: Sequence[Json]) -> list[Any]:
    """The conversation with its tools, calls and results written as plain text.

    The tools go in a user's turn, which every template has. It is the first one, so that later turns hit the prefix
    cache.
    """
    shown: list[Any] = []
    after_result = False
    for message in messages:
        role = message.get("role") if isinstance(message, Mapping) else None  # a bad one is refused when it is rendered
        if role == "tool":
            result = _parts("The function returned: ", message.get("content"), "\n")
            earlier = shown.pop()["content"] if after_result else []  # some templates need the roles to alternate
            message = {"role": "user", "content": _parts(earlier, result)}
        elif role and isinstance(calls := message.get("tool_calls"), list):
            message = {"role": role, "content": _parts(message.get("content"), "\n".join(map(_call_text, calls)))}
        shown.append(message)
        after_result = role == "tool"
    listed = "\n".join([INSTRUCTION, *(_text(_described(tool["function"])) for tool in tools)])
    for number, message in enumerate(shown):
        if isinstance(message, Mapping) and message.get("role") == "user":
            shown[number] = {**message, "content": _parts(listed + "\n\n", message.get("content"))}
            return shown
    return [*shown, {"role": "user", "content": listed}]


def _described(function: Json) -> Json:
    return {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}


def _call_text(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return _text(call)
    arguments = call_arguments(function.get("arguments") or {})
    written = arguments if isinstance(arguments, str) else _text(arguments)
    return f'{{"function": {_text(function.get("name"))}, "arguments": {written}}}'


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parts(*contents: Any) -> list[Any]:
    """Joins contents, each of which is text, a list of parts, or nothing, with no line break between them."""
    parts: list[Any] = []
    for content in filter(None, contents):
        first, *rest = content if isinstance(content, list) else [{"type": "text", "text": content}]
        if parts and _is_text(parts[-1]) and _is_text(first):
            first = {"type": "text", "text": parts.pop()["text"] + first["text"]}
        parts += [first, *rest]
    return parts


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
