"""A Responses request's `instructions` and `input`, as chat messages."""

import reprlib

from unmask.protocol import limits
from unmask.protocol.conversation import image_part, past_call
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields

ITEMS = ("message", "reasoning", "function_call", "function_call_output")


def take_messages(fields: Fields) -> list[Json]:
    instructions, given = fields.take("instructions", str), fields.require("input", object)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(given, str):
        return [*messages, {"role": "user", "content": given}]
    if not isinstance(given, list):
        raise fields.error("input", f"must be a string or a list of items; got {reprlib.repr(given)}")
    limits.at_most("input", len(given), limits.MAX_MESSAGES, "items")
    for item in fields.each("input", given):
        kind = item.one_of("type", ITEMS, "message")
        if kind == "function_call_output":
            call_id = item.take("call_id", str)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(item, "output")})
        elif kind == "function_call":
            _turn(messages).setdefault("tool_calls", []).append(past_call(item.take("call_id", str, ""), item))
        elif kind == "reasoning":
            parts = item.each("content", item.take("content", list, []))
            parts = parts or item.each("summary", item.take("summary", list, []))
            if thought := "\n".join(part.require("text", str) for part in parts):
                _turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = thought
        elif (role := item.one_of("role", ("system", "developer", "user", "assistant"))) == "assistant":
            _turn(messages, "content", "tool_calls")["content"] = _content(item, "content")
        else:
            messages.append({"role": role, "content": _content(item, "content")})
    return messages


def _turn(messages: list[Json], *not_after: str) -> Json:
    """The assistant's message to which the next item belongs.

    A thought, a text and calls are separate items, but one message. A new one begins if the last already has any of the
    fields `not_after`.
    """
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & not_after:
        messages.append({"role": "assistant"})
    return messages[-1]


def _content(item: Fields, name: str) -> str | list[Json]:
    content = item.require(name, object)
    if not isinstance(content, str | list):
        raise item.error(name, f"must be a string or a list of parts; got {reprlib.repr(content)}")
    return content if isinstance(content, str) else list(map(_part, item.each(name, content)))


def _part(given: Fields) -> Json:
    kind = given.one_of("type", ("input_text", "output_text", "text", "refusal", "input_image"))
    if kind == "input_image":
        return image_part(given, "image_url")
    return {"type": "text", "text": given.require("refusal" if kind == "refusal" else "text", str)}
