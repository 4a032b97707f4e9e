"""Reads a plain row's prompt, settings and tools."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unmask.batch.input.columns import FORM, TEMPLATE, without_nulls
from unmask.config.sampling import SamplingParams
from unmask.config.strict_json import read_json
from unmask.decoders.prompt import Prompt
from unmask.engine.engine import Engine
from unmask.errors import ParameterError
from unmask.protocol.common import known_as, merge_response_format
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.tools.use import ToolUse

if TYPE_CHECKING:
    from unmask.batch.rows import RowOptions

_NOT_VARIABLES = ("self", "messages", "chat_template")


def check_flags(engine: Engine, options: "RowOptions") -> None:
    """Refuses the job's own settings, and compiles its grammar. Without --tools, the rows may bring their own."""
    engine.input_processor.resolve(options.params)
    if "tools" in options.tool_fields:
        ToolUse(Fields(options.tool_fields), engine.input_processor).constrain(options.params)


def read_plain(
    fields: Json, engine: Engine, options: "RowOptions", seed: Json
) -> tuple[Prompt, SamplingParams, ToolUse | None]:
    """The last is set if the answer's tool calls are to be returned apart from its text."""
    inputs, columns = engine.input_processor, options.columns
    value: Any
    if columns.template is not None and not columns.sends_chats:
        value, is_chat = inputs.prompts.escaped(columns.rendered(fields, inputs.prompts.tokenizer.markers)), False
    else:
        value, is_chat = columns.prompt_of(fields)
    template = {name: without_nulls(value) for name, value in columns.settings_of(fields, TEMPLATE).items()}
    if isinstance(template.get("tools"), str):  # as a table may hold them
        template["tools"] = read_json("tools", template["tools"])
    own = Fields(options.tool_fields | columns.settings_of(fields) | columns.settings_of(fields, FORM) | template)
    if (names := [name for name in own.rest if name in (*TEMPLATE, "tool_choice")]) and not is_chat:
        raise ParameterError("prompt", f"{' and '.join(names)} cannot be honoured: a plain prompt has no template")
    variables = own.take("chat_template_kwargs", object, {})
    if not isinstance(variables, dict) or any(type(name) is not str or name in _NOT_VARIABLES for name in variables):
        raise ParameterError("chat_template_kwargs", "chat_template_kwargs must be an object of template variables")
    form_name = merge_response_format(own)
    tool_use = ToolUse(own, inputs) if options.tool_fields or _wants_calls(own.rest) else None
    if "tools" in own.rest:  # they only go to the template, in whatever shape it reads
        variables = variables | {"tools": own.rest.pop("tools")}
    if tool_use and is_chat:
        prompt = tool_use.prompt(value, variables)
    else:
        prompt = inputs.prompts.chat(value, **variables) if is_chat else inputs.prompts.plain(value)
    if prompt.thinking is not None:  # the row's `enable_thinking` overrides --thinking too
        own.rest.setdefault("thinking", prompt.thinking)
    params = options.params  # checked once, and shared by the rows that change nothing
    if changes := seed | own.rest:
        with known_as(form_name):
            params = replace(params, **changes)
            if own.rest and params.structured_outputs:
                inputs.resolve(params)
    return prompt, tool_use.constrain(params) if tool_use else params, tool_use


def _wants_calls(fields: Json) -> bool:
    """Tools alone leave the model's text as it is written."""
    tools = fields["tools"] if isinstance(fields.get("tools"), list) else []
    functions: list[Any] = [tool.get("function") for tool in tools if isinstance(tool, Mapping)]
    strict = any(isinstance(function, Mapping) and function.get("strict") for function in functions)
    chosen = "tool_choice" in fields or "parallel_tool_calls" in fields
    return chosen or strict or bool(tools and fields.get("structured_outputs"))
