"""The fields that chat and completions share: streaming, the token limit, effort and the answer's form."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from unmask.decoders.prompt import Prompt
from unmask.errors import ContextLengthError, ParameterError
from unmask.protocol.call import StreamOptions
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
KINDS = ("text", "json_object", "json_schema")


def take_streaming(fields: Fields) -> tuple[bool, StreamOptions]:
    stream = fields.take("stream", bool, False)
    given = Fields(fields.take("stream_options", dict, {}), "stream_options")
    options = StreamOptions(
        include_usage=given.take("include_usage", bool, False),
        continuous_usage_stats=given.take("continuous_usage_stats", bool, False),
        include_drafts=given.take("include_drafts", bool, False),
    )
    given.ignore_rest(StreamOptions.__slots__)
    if options.include_drafts and not stream:
        raise given.error("include_drafts", "needs stream to be true")
    return stream, options


def take_effort(fields: Fields) -> str | None:
    """The `reasoning_effort`, if there is one. Any but "none" asks for thinking."""
    return fields.one_of("reasoning_effort", EFFORTS) if "reasoning_effort" in fields.rest else None


def merge_token_limits(fields: Fields) -> str:
    """Renames `max_completion_tokens` to `max_tokens`. Returns the name that the request used, for errors."""
    if (limit := fields.take("max_completion_tokens", int)) is None:
        return "max_tokens"
    if limit < 1:
        raise fields.error("max_completion_tokens", f"must be at least 1; got {limit}")
    if fields.rest.setdefault("max_tokens", limit) != limit:
        raise fields.error("max_completion_tokens", "and max_tokens differ; send one of them")
    return "max_completion_tokens"


def check_context(param: str, max_tokens: int | None, prompts: Sequence[Prompt], context: int) -> None:
    """Refuses a limit past the context's end, which `LLM` would clip. Gateways match the message's first words."""
    longest = max(len(prompt.token_ids) for prompt in prompts)
    if max_tokens is not None and longest + max_tokens > context:
        raise ContextLengthError(
            param,
            f"This model's maximum context length is {context} tokens, but the prompt has {longest} and {param} "
            f"asks for {max_tokens} more",
        )


def merge_response_format(fields: Fields) -> str:
    """Turns `response_format` into `structured_outputs`. Returns the name that the request used, for errors."""
    if "response_format" not in fields.rest:
        return "structured_outputs"
    form = _form(fields.inner("response_format"))
    if not fields.rest.get("structured_outputs"):
        fields.rest["structured_outputs"] = form  # {"type": "text"} is empty, and overrides a batch job's form
    elif form:
        raise fields.error("response_format", "and structured_outputs both give the answer's form; send one of them")
    return "response_format" if form else "structured_outputs"


@contextmanager
def known_as(name: str) -> Iterator[None]:
    """Rewrites the engine's refusals of `structured_outputs` to name the field that the user sent instead."""
    try:
        yield
    except ParameterError as error:
        if name == "structured_outputs" or "structured_outputs" not in str(error):
            raise
        message = re.sub(r"structured_outputs(\.\w+)?", lambda _: name, str(error), count=1)
        raise type(error)(name if error.param == "structured_outputs" else error.param, message) from None


def _form(given: Fields) -> Json:
    kind = given.one_of("type", KINDS)
    form: Json = {"json_object": True} if kind == "json_object" else {}
    if kind == "json_schema":
        described = given.inner("json_schema")
        form = {"json": described.require("schema", dict)}
        for label, label_kind in (("name", str), ("description", str), ("strict", bool)):  # it is always strict
            described.take(label, label_kind)
        described.close()
    given.close()
    return form
