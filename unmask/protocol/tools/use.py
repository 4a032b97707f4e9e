"""A request's `tools`, `tool_choice` and `parallel_tool_calls`: what the model sees, may write, and has called."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unmask.config.sampling import SamplingParams
from unmask.config.strict_json import read_json
from unmask.config.structured import StructuredOutputsParams
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.protocol.errors import Json, known_as
from unmask.protocol.fields import Fields
from unmask.protocol.tools.formats import PLAIN, ToolCall, ToolCallReader, tool_format_of
from unmask.protocol.tools.grammar import ConstrainedCallReader, Otherwise, calls_grammar, with_function_names
from unmask.protocol.tools.prompt import with_tools_as_text
from unmask.sampler.grammar.calls import CallsForm
from unmask.sampler.grammar.schema import without_annotations

ANY_OBJECT = {"type": "object"}
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_MORE_KEYS = ("additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf")


class ToolUse:
    """A request's tools, checked. Call `constrain` with its settings before reading any answer."""

    def __init__(self, fields: Fields, inputs: InputProcessor, prompts: PromptBuilder | None = None) -> None:
        self._inputs = inputs
        self._prompts = prompts or inputs.prompts  # a request may bring its own template
        tools = fields.take("tools", list, [])
        limits.at_most("tools", len(tools), limits.MAX_TOOLS, "tools")
        functions = list(map(_function, fields.each("tools", tools)))
        self.parallel: bool = fields.take("parallel_tool_calls", bool, True)
        choice, name = _choice(fields)
        self.tools: list[Json] = [] if choice == "none" else tools
        self._forced = choice in ("required", "function")
        # The functions that may be called, by their places in `tools`.
        self._callable = {n: function for n, function in enumerate(functions) if name in (None, function["name"])}
        if self._forced and not self._callable:
            raise fields.error(
                "tool_choice", f"names {reprlib.repr(name)}, which is not in tools" if name else "needs tools"
            )
        self.parallel &= name is None
        self._parameters = {function["name"]: function["parameters"] or {} for function in self._callable.values()}
        shown = self.tools and self._prompts.shows_tools
        self._native = tool_format_of(self._prompts.template, self._parameters) if shown else None
        self._format = self._native or PLAIN
        self.constrained = self._forced or any(function["strict"] for function in functions)
        self._text_first = False

    def prompt(self, messages: Sequence[Any], variables: Json) -> Prompt:
        prompts = self._prompts
        if self._forced and not prompts.shows_tools and isinstance(messages, list) and messages:
            return prompts.chat(with_tools_as_text(messages, [self.tools[n] for n in self._callable]), **variables)
        variables = variables | ({"tools": self.tools} if self.tools else {})
        return prompts.chat(messages, **variables)

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """The settings under which the calls are valid, if they have to be. It compiles a grammar."""
        if not self.tools:
            return params
        if not (self._native or self._forced):
            forms = "Qwen's, Qwen3-Coder's or Gemma's tool calls"
            raise ParameterError(
                "tools", f"tools needs a chat template with {forms}, or a tool_choice that forces a call"
            )
        answer = StructuredOutputsParams.of(params.structured_outputs or {})
        self.constrained |= answer is not None
        if not self.constrained:
            return params
        otherwise = None if self._forced else self._otherwise(answer)
        self._text_first, schemas = otherwise == "text", self._schemas()
        grammar = calls_grammar(self._format, schemas, self.parallel, otherwise, self._prompts.tokenizer.special_tokens)
        try:
            with known_as("tools"):
                compact = bool(answer and answer.disable_any_whitespace)
                form = CallsForm(grammar=grammar, disable_any_whitespace=compact)
                self._inputs.grammars.compile(form)
        except ParameterError as error:
            if error.param != "tools":
                raise
            if "too large" not in str(error):
                self._blame(schemas)
            raise ParameterError("tools", with_function_names(str(error), schemas)) from None
        return replace(params, structured_outputs=form)

    def reader(self) -> ToolCallReader | None:
        if self.tools and self.constrained:
            return ConstrainedCallReader(self._format, self._parameters, self._text_first)
        return ToolCallReader(self._format) if self.tools else None

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        """A whole answer's content and calls."""
        reader = self.reader()
        content, calls = reader.feed(text, True) if reader else (text, [])
        return content, calls if self.parallel else calls[:1]

    def _otherwise(self, answer: StructuredOutputsParams | None) -> Otherwise:
        if answer is None:
            return "text"
        if answer.kind not in ("json", "json_object"):
            raise ParameterError("tools", f"tools cannot be combined with a {answer.kind}, but only with JSON")
        return ANY_OBJECT if answer.json_object else read_json("structured_outputs", answer.json)

    def _schemas(self) -> dict[str, Json]:
        """The schema to enforce for each function. A forced call keeps to its parameters even if it is not strict."""
        schemas: dict[str, Json] = {}
        for number, function in self._callable.items():
            place, name, parameters = f"tools[{number}].function", function["name"], function["parameters"]
            if name in schemas or not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII):
                problem = "must be unique, and up to 128 letters, digits and _.:/-"
                raise ParameterError(f"{place}.name", f"{place}.name {problem}; got {reprlib.repr(name)}")
            if not (self._forced or function["strict"]):
                parameters = ANY_OBJECT
            if parameters and parameters.get("type", "object") != "object":
                raise ParameterError(f"{place}.parameters", f"{place}.parameters must have the type 'object'")
            schemas[name] = _closed(without_annotations(parameters)) if parameters else NO_ARGUMENTS
        return schemas

    def _blame(self, schemas: dict[str, Json]) -> None:
        """Raises the refusal of the first schema that does not compile alone."""
        for number, schema in zip(self._callable, schemas.values(), strict=True):
            with known_as(f"tools[{number}].function.parameters"):
                self._inputs.grammars.compile(StructuredOutputsParams(json=schema))


def _closed(parameters: Json) -> Json:
    """Forbids arguments that the schema does not list, which models invent, unless it provides for others."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    is_whole = isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
    return parameters | (NO_ARGUMENTS if is_whole and parameters.keys().isdisjoint(_MORE_KEYS) else ANY_OBJECT)


def _function(tool: Fields) -> Json:
    tool.refuse_unless("type", "function")
    function = tool.inner("function")
    function.take("description", str)
    name, parameters = function.require("name", str), function.take("parameters", dict)
    return {"name": name, "parameters": parameters, "strict": function.take("strict", bool, False)}


def _choice(fields: Fields) -> tuple[str, str | None]:
    """The kind of choice, and the function's name if it has one."""
    if not isinstance(fields.rest.get("tool_choice"), dict):
        if (choice := fields.take("tool_choice", object, "auto")) not in ("auto", "none", "required"):
            problem = (
                f"must be 'auto', 'none', 'required' or an object that names a function; got {reprlib.repr(choice)}"
            )
            raise fields.error("tool_choice", problem)
        return choice, None
    given = fields.inner("tool_choice")
    given.refuse_unless("type", "function")
    name = given.inner("function").require("name", str)
    given.close()
    return "function", name
