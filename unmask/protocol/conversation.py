"""From a request's messages, tools and template variables to a prompt."""

import inspect
import re
from typing import Any

from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.images import DETAILS
from unmask.engine.inputs.messages import call_arguments
from unmask.engine.inputs.processor import InputProcessor
from unmask.errors import MissingExtraError, ParameterError
from unmask.models.tokenizer import Tokenizer
from unmask.protocol import limits
from unmask.protocol.call import take_effort
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.tools.use import ToolUse

ROLES = ("system", "developer", "user", "assistant", "tool")
# Names that a request may not set, beside the special tokens and the arguments of `apply_chat_template`.
_RESERVED = {"messages", "conversations", "raise_exception", "strftime_now", "namespace", "range", "dict"}


class Conversation:
    """A request's chat, checked. `prompt` renders it, which costs more, so call that after the other checks."""

    def __init__(self, fields: Fields, inputs: InputProcessor) -> None:
        messages = fields.require("messages", list)
        self._messages = list(map(_message, fields.each("messages", messages)))
        prompts = inputs.prompts
        if (template := fields.take("chat_template", str)) is not None:
            limits.at_most("chat_template", len(template), limits.MAX_TEMPLATE_CHARACTERS, "characters in a template")
            prompts = prompts.with_template(template)
        self._variables = _template_variables(fields, prompts.tokenizer)
        self.thinking: bool | None = self._variables.get("enable_thinking")
        for name, default in (("add_generation_prompt", True), ("continue_final_message", False)):
            self._variables[name] = fields.take(name, bool, default)
        fields.refuse_unless("add_special_tokens", False)
        self.tool_use = ToolUse(fields, inputs, prompts)

    def prompt(self) -> Prompt:
        try:
            return self.tool_use.prompt(self._messages, self._variables)
        except ParameterError as error:
            raise type(error)("messages" if error.param == "prompt" else error.param, str(error)) from None
        except MissingExtraError as error:
            raise ParameterError("messages", f"this server cannot read images: {error}") from None


def _message(given: Fields) -> Json:
    """One message. Unknown fields are dropped, since clients send replies back with additions such as `annotations`."""
    role = given.one_of("role", ROLES)
    message: Json = {"role": role}
    for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if text := given.take(name, str):
            message[name] = text
    if calls := given.each("tool_calls", given.take("tool_calls", list, [])):
        message["tool_calls"] = [past_call(call.take("id", str, ""), call.inner("function")) for call in calls]
    if role == "assistant":
        given.rest.setdefault("content", "")
    message["content"] = given.text_or_parts("content", _part)
    for name in ("audio", "function_call"):
        given.refuse_unless(name)
    return message


def _part(given: Fields) -> Json:
    """One part of a message. It is built anew, because `LLM` also takes parts that name a file to open."""
    kind = given.one_of("type", ("text", "refusal", "image_url"))
    if kind != "image_url":
        return {"type": kind, kind: given.require(kind, str)}
    image = given.inner("image_url")
    part = image_part(image, "url")
    image.ignore_rest(["url", "detail"])
    return part


def image_part(given: Fields, name: str) -> Json:
    """The image whose URL is in the field `name`."""
    url = given.require(name, str)
    if not url.startswith("data:"):
        raise given.error(name, "must be a data URL: the server fetches nothing and opens no file")
    given.one_of("detail", DETAILS, "auto")
    return {"type": "image_url", "image_url": {"url": url}}


def past_call(call_id: str, function: Fields) -> Json:
    name, arguments = function.require("name", str), call_arguments(function.take("arguments", object) or {})
    if not isinstance(arguments, dict):
        raise function.error("arguments", "must hold a JSON object")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _template_variables(fields: Fields, tokenizer: Tokenizer) -> dict[str, Any]:
    """The variables for the chat template. A request may set only scalars that it reads and nothing else sets."""
    given = fields.optional("chat_template_kwargs")
    if effort := take_effort(fields):
        given.rest.setdefault("enable_thinking", effort != "none")
        if effort != "none" and "reasoning_effort" in str(tokenizer.pretrained.chat_template):
            given.rest.setdefault("reasoning_effort", effort)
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
