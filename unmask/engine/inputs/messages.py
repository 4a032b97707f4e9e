"""Brings a message in OpenAI's shape into the shape that chat templates read, for every front end."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from unmask.engine.inputs.images import PART_TYPES
from unmask.errors import ParameterError
from unmask.models.tokenizer import Message, Tokenizer

# Captures a lone surrogate in JSON text. The first two branches skip an escaped backslash and a valid pair.
_SURROGATES = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def for_template(message: Any, images: list[Mapping[str, Any]] | None) -> Message:
    """Converts one message, and adds its image parts to `images`. That is None for a model that takes no images."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ParameterError("messages", f"a message needs a role and content; got {reprlib.repr(message)}")
    shown, content, calls = dict(message), message.get("content"), message.get("tool_calls")
    if message["role"] == "developer":  # OpenAI's newer name, which templates do not know
        shown["role"] = "system"
    if content is None and (calls or message.get("refusal")):
        content = ""
    if not isinstance(content, str | list | tuple):
        raise ParameterError("messages", f"a message's content is a string or a list; got {reprlib.repr(content)}")
    shown["content"] = content if isinstance(content, str) else _joined(content, images)
    if isinstance(calls, list | tuple):
        shown["tool_calls"] = list(map(_past_call, calls))
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        shown |= {"reasoning": thought, "reasoning_content": thought}  # templates differ in which they read
    return shown


def escaped_message(message: Message, tokenizer: Tokenizer) -> Message:
    """Escapes the special tokens in a message. A thought's tags stay where templates look for them."""
    markers = tokenizer.outer_markers if message["role"] in ("assistant", "system") else tokenizer.markers
    return {
        name: (markers if name == "content" else tokenizer.markers).escape_all(value) for name, value in message.items()
    }


def with_last_calls_apart(messages: list[Message]) -> list[Message] | None:
    """Splits the last message with both text and tool calls in two, if only the calls' results follow it."""
    last = max((number for number, message in enumerate(messages) if message["role"] != "tool"), default=0)
    caller, results = messages[last], messages[last + 1 :]
    if not (results and caller.get("tool_calls") and caller["content"]):
        return None
    said = {name: value for name, value in caller.items() if name != "tool_calls"}
    called = {"role": caller["role"], "content": "", "tool_calls": caller["tool_calls"]}
    return [*messages[:last], said, called, *results]


def call_arguments(given: Any) -> Any:
    """A call's arguments as the object that templates want, from the JSON text that clients hold.

    Text that `max_tokens` cut short gives the arguments that were written so far. Anything else stays as it is.
    """
    if isinstance(given, str):
        text = _SURROGATES.sub(lambda match: "\N{REPLACEMENT CHARACTER}" if match[1] else match[0], given)
        with suppress(ValueError, RecursionError):
            return arguments if isinstance(arguments := json.loads(text or "{}"), dict) else given
        for ending in ('"', ""):  # the quote keeps a string that was cut
            with suppress(ValueError):
                if isinstance(arguments := from_json((text + ending).encode(), allow_partial=True), dict):
                    return arguments
    return given


def _past_call(call: Any) -> Any:
    """An earlier tool call, with its arguments parsed. Batch jobs and commands give it with no `function` key."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "arguments" not in function:
        return call
    parsed = {**function, "arguments": call_arguments(function["arguments"])}
    return {**(parsed if function is call else call), "function": parsed}


def _joined(parts: Sequence[Any], images: list[Mapping[str, Any]] | None) -> str | list[Message]:
    """Joins text parts, since most templates would print a list as Python does. With an image, it stays a list."""
    if images is None or not any(map(_is_image, parts)):
        return "\n".join(_text_of(part, images is not None) for part in parts)
    images += filter(_is_image, parts)
    shown: list[Message] = []
    for is_image, run in groupby(parts, _is_image):
        alike = list(run)
        shown += [{"type": "image"} for _ in alike] if is_image else [{"type": "text", "text": _joined(alike, images)}]
    return shown


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def _text_of(part: Any, takes_images: bool) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        types = "'text', 'image' or 'image_url'" if takes_images else "'text'"
        raise ParameterError(
            "messages", f"this model takes only content parts of type {types}; got {reprlib.repr(part)}"
        )
    return part[kind]
