"""Rewrites a Responses request as a chat request, which the chat route's code then checks."""

import json
import re
import reprlib

from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.records import RequestOutput
from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.protocol.chat import ChatCall
from unmask.protocol.conversation import image_part, past_call
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.responses.output import ResponseEvents

# Chat's names, and what a Responses request calls them.
RENAMED = {
    "messages": "input",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
# The settings that a response repeats, with what it says of those that the request left out.
REPEATED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "temperature", "top_p", "reasoning"]),
    "text": {"format": {"type": "text"}},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "top_logprobs": 0,
    "metadata": {},
}
_NOT_OFFERED = ("n", "prompt_logprobs", "return_trajectory")  # settings for which a response has no place
_TOOL_FIELDS = ("name", "description", "parameters", "strict")
ITEMS = ("message", "reasoning", "function_call", "function_call_output")


class ResponsesCall(ChatCall):
    def __init__(self, fields: Fields, inputs: InputProcessor, model_name: str, defaults: Json) -> None:
        _refuse_what_is_not_offered(fields)
        self._settings = {name: fields.rest.get(name, default) for name, default in REPEATED.items()}
        _check_metadata(fields)
        chat = {"messages": _messages(fields), "max_completion_tokens": fields.take("max_output_tokens", int)}
        chat |= _tools(fields, self._settings) | _format(fields) | _effort(fields)
        _check_size(self._settings)
        if "message.output_text.logprobs" in fields.take("include", list, []) or fields.rest.get("top_logprobs"):
            chat["logprobs"] = True
        fields.optional("stream_options").ignore_rest(["include_drafts"])
        defaults = {name: value for name, value in defaults.items() if name not in _NOT_OFFERED}
        try:
            super().__init__(Fields(fields.rest | chat), inputs, model_name, defaults)
        except ParameterError as error:
            param, message = _own_name(error.param), str(error)
            if error.param != "messages" or message.startswith("messages"):  # elsewhere that is a plain word
                message = message.replace(error.param, param, 1)
            raise type(error)(param, message) from None

    def chunker(self, request_id: str) -> ResponseEvents:
        return ResponseEvents(self, request_id, self._settings)

    def response(self, request_id: str, outputs: list[RequestOutput]) -> Json:
        """The plain response. It is taken from a stream's last event, so that the two cannot differ."""
        events = self.chunker(request_id)
        return [*events.chunks(0, outputs[0]), *events.closing()][-1]["response"]


def _refuse_what_is_not_offered(fields: Fields) -> None:
    for name in ("previous_response_id", "conversation", "prompt"):
        fields.refuse_unless(name, instead="this server stores nothing, so send the whole conversation as input")
    for name, own in (RENAMED | {"logprobs": "include"}).items():
        fields.refuse_unless(name, instead=f"this endpoint takes {own}")
    fields.refuse_unless("n", 1)
    fields.refuse_unless("prompt_logprobs")
    for name in ("return_token_ids", "return_trajectory"):
        fields.refuse_unless(name, False, instead="use /v1/chat/completions")


def _check_metadata(fields: Fields) -> None:
    metadata = fields.take("metadata", dict, {})
    limits.at_most("metadata", len(metadata), limits.MAX_METADATA_PAIRS, "pairs")
    for key, value in metadata.items():
        limits.at_most("metadata", len(key), limits.MAX_METADATA_KEY_CHARACTERS, "characters in a key")
        if not isinstance(value, str):
            raise fields.error("metadata", f"must have strings as values, and {key!r} has another kind")
        limits.at_most("metadata", len(value), limits.MAX_METADATA_VALUE_CHARACTERS, "characters in a value")


def _check_size(settings: Json) -> None:
    """Limits the settings that a response repeats. Some are not in the prompt, so the context is no limit."""
    sizes = {name: len(json.dumps(value)) for name, value in settings.items()}
    largest = max(sizes, key=sizes.__getitem__)
    limits.at_most(largest, sum(sizes.values()), limits.MAX_REPEATED_BYTES, "bytes of settings that a response repeats")


def _own_name(param: str) -> str:
    param = re.sub(r"(?<=\])\.function|(?<=^response_format)\.json_schema|(?<=^tool_choice)\.function", "", param)
    head, dot, rest = param.partition(".")
    return RENAMED.get(head, head) + dot + rest


def _tools(fields: Fields, settings: Json) -> Json:
    """`tools` and `tool_choice` in chat's shape. That shape is accepted too, since a batch job's --tools has it."""
    tools, functions = fields.take("tools", list, []), []
    limits.at_most("tools", len(tools), limits.MAX_TOOLS, "tools")
    for tool in fields.each("tools", tools):
        tool.refuse_unless("type", "function", instead="this server runs no tools of its own, so offer a function")
        given = tool.take("function", dict, tool.rest)
        functions.append({name: value for name, value in given.items() if name in _TOOL_FIELDS})
    settings["tools"] = [{"type": "function"} | function for function in functions]
    chat: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
    if isinstance(fields.rest.get("tool_choice"), dict):
        choice = fields.inner("tool_choice")
        choice.refuse_unless("type", "function")
        name = (choice.inner("function") if "function" in choice.rest else choice).require("name", str)
        settings["tool_choice"] = {"type": "function", "name": name}
        chat["tool_choice"] = {"type": "function", "function": {"name": name}}
    return chat


def _format(fields: Fields) -> Json:
    text = fields.optional("text")
    text.refuse_unless("verbosity", "medium")
    form = text.take("format", dict)
    text.ignore_rest(["format"])
    if form and form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": {name: form[name] for name in form.keys() - {"type"}}}
    return {"response_format": form}


def _effort(fields: Fields) -> Json:
    """`reasoning` as chat's `reasoning_effort`. Its `summary` is ignored, since a thought is returned whole."""
    reasoning = fields.optional("reasoning")
    effort = reasoning.take("effort", str)
    reasoning.ignore_rest(["effort"])
    return {"reasoning_effort": effort}


def _messages(fields: Fields) -> list[Json]:
    instructions, given = fields.take("instructions", str), fields.require("input", object)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(given, str):
        return [*messages, {"role": "user", "content": given}]
    if not isinstance(given, list):
        raise fields.error("input", f"must be a string or a list of items; got {reprlib.repr(given)}")
    for item in fields.each("input", given):
        kind = item.one_of("type", ITEMS, "message")
        if kind == "function_call_output":
            call_id = item.take("call_id", str)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": item.text_or_parts("output", _part)})
        elif kind == "function_call":
            _turn(messages).setdefault("tool_calls", []).append(past_call(item.take("call_id", str, ""), item))
        elif kind == "reasoning":
            parts = item.each("content", item.take("content", list, []))
            parts = parts or item.each("summary", item.take("summary", list, []))
            if thought := "\n".join(part.require("text", str) for part in parts):
                _turn(messages, "reasoning", "content", "tool_calls")["reasoning"] = thought
        elif (role := item.one_of("role", ("system", "developer", "user", "assistant"))) == "assistant":
            _turn(messages, "content", "tool_calls")["content"] = item.text_or_parts("content", _part)
        else:
            messages.append({"role": role, "content": item.text_or_parts("content", _part)})
    return messages


def _turn(messages: list[Json], *not_after: str) -> Json:
    """The assistant's message to which the next item belongs.

    A thought, a text and calls are separate items, but one message. A new one begins if the last already has any of the
    fields `not_after`.
    """
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & not_after:
        messages.append({"role": "assistant"})
    return messages[-1]


def _part(given: Fields) -> Json:
    kind = given.one_of("type", ("input_text", "output_text", "text", "refusal", "input_image"))
    if kind == "input_image":
        return image_part(given, "image_url")
    return {"type": "text", "text": given.require("refusal" if kind == "refusal" else "text", str)}
