"""From a request's messages, tools and template variables to a prompt."""

import inspect
import json
import re
import reprlib
from typing import Any

from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.errors import MissingExtraError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.protocol import limits
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.tool_use import ToolUse

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# What the template is given already, beside the special tokens and the arguments of `apply_chat_template`.
_RESERVED = {"messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict"}


class Conversation:
    """Takes its fields from a request and checks them. Rendering costs more, so it waits for the other checks."""

    def __init__(self, fields: Fields, engine: Engine) -> None:
        messages = fields.require("messages", list)
        limits.at_most("messages", len(messages), limits.MAX_MESSAGES, "messages")
        self._messages = [self._message(message) for message in fields.each("messages", messages)]
        self._variables = _template_variables(fields, engine.input_processor.prompts.tokenizer)
        self.thinking: bool | None = self._variables.get("enable_thinking")
        fields.refuse_unless("add_generation_prompt", True)
        fields.refuse_unless("continue_final_message", False)
        self.tool_use = ToolUse(fields, engine.input_processor)

    def prompt(self) -> Prompt:
        try:
            return self.tool_use.prompt(self._messages, self._variables)
        except ParameterError as error:
            raise type(error)("messages" if error.param == "prompt" else error.param, str(error)) from None
        except MissingExtraError as error:
            raise ParameterError("messages", f"this server cannot read images: {error}") from None

    def _message(self, given: Fields) -> Json:
        role = given.require("role", str)
        if role not in ROLES:
            raise given.error("role", f"must be one of {', '.join(ROLES)}; got {reprlib.repr(role)}")
        message: Json = {"role": ROLES[role]}
        for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
            if text := given.take(name, str):
                message[name] = text
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            message |= {"reasoning": thought, "reasoning_content": thought}  # templates differ in which they read
        if calls := given.take("tool_calls", list):
            message["tool_calls"] = [_past_call(call) for call in given.each("tool_calls", calls)]
        content = given.take("content", object, "") if role == "assistant" else given.require("content", object)
        if isinstance(content, list):
            content = [self._part(part) for part in given.each("content", content)]
        elif not isinstance(content, str):
            raise given.error("content", f"must be a string or a list of parts; got {reprlib.repr(content)}")
        for name in ("audio", "function_call"):
            given.refuse_unless(name)
        # Other fields are ignored, since clients send replies back with additions such as `annotations`.
        return message | {"content": content}

    def _part(self, given: Fields) -> Json:
        """Builds the part anew, since `LLM` also takes parts that name a file, and a request must not open one."""
        kind = given.require("type", str)
        if kind == "text":
            return {"type": kind, "text": given.require("text", str)}
        if kind != "image_url":
            raise given.error("type", f"must be 'text' or 'image_url'; got {reprlib.repr(kind)}")
        image = given.inner("image_url")
        url = image.require("url", str)
        if not url.startswith("data:"):
            raise image.error("url", "must be a data URL: the server fetches nothing and opens no file")
        image.refuse_unless("detail", "auto")
        image.close()
        return {"type": kind, "image_url": {"url": url}}


def _past_call(given: Fields) -> Json:
    """Clients hold a call's arguments as JSON text, and templates want the object."""
    function = given.inner("function")
    name, arguments = function.require("name", str), function.take("arguments", object) or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise function.error("arguments", "must hold a JSON object")
    limits.check_json("messages", arguments)
    return {"id": given.take("id", str, ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _template_variables(fields: Fields, tokenizer: Tokenizer) -> dict[str, Any]:
    """A request may set only scalar variables that the template reads and that nothing else sets."""
    given = Fields(fields.take("chat_template_kwargs", dict, {}), "chat_template_kwargs")
    if fields.rest.get("reasoning_effort") == "none":
        given.rest.setdefault("enable_thinking", False)
    fields.refuse_unless("reasoning_effort", "none")
    thinking = given.take("enable_thinking", bool)
    if given.rest:
        pretrained = tokenizer.pretrained
        taken = {*inspect.signature(pretrained.apply_chat_template).parameters, *pretrained.special_tokens_map, "self"}
        free = set(re.findall(r"\w+", str(pretrained.chat_template))) - taken - _RESERVED
        for name, value in given.rest.items():
            if name not in free:
                raise given.error(name[:100], "is not a variable that a request can set in this model's template")
            if isinstance(value, list | dict) or len(str(value)) > limits.MAX_SETTING_CHARACTERS:
                raise given.error(
                    name, f"must be true, false, a number or up to {limits.MAX_SETTING_CHARACTERS} characters"
                )
    return given.rest | ({} if thinking is None else {"enable_thinking": thinking})
