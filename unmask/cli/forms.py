"""The flags that stand for a chat request's `response_format` and tool fields."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from unmask.cli.flags import json_flag
from unmask.config.options import given_options, option
from unmask.config.sampling import SamplingParams


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    response_format: Mapping[str, Any] | None = option(None, "OpenAI's way to give --structured-outputs.")

    def onto(self, params: SamplingParams) -> SamplingParams:
        if self.response_format is None:
            return params
        from unmask.protocol.common import known_as, merge_response_format
        from unmask.protocol.fields import Fields  # imports torch

        fields = Fields({"response_format": self.response_format, "structured_outputs": params.structured_outputs})
        with known_as(merge_response_format(fields)):
            return replace(params, **fields.rest)


@dataclass(frozen=True, kw_only=True)
class ToolFlags:
    tools: str | None = option(None, "A JSON list of tools in OpenAI's shape, or @FILE.")
    tool_choice: str | None = option(None, "auto, none, required, or the name of the function to call.")
    parallel_tool_calls: bool | None = option(None, "Whether an answer may have several calls; by default it may.")

    def fields(self) -> dict[str, Any]:
        """The flags as fields of a chat request."""
        fields = given_options(self)
        if self.tools is not None:
            fields["tools"] = json_flag("tools", self.tools)
        if self.tool_choice not in (None, "auto", "none", "required"):
            fields["tool_choice"] = {"type": "function", "function": {"name": self.tool_choice}}
        return fields
