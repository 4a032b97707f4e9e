"""The fields and checks that both generating endpoints share."""

from collections.abc import Sequence

from unmask.decoders.prompt import Prompt
from unmask.errors import ContextLengthError
from unmask.protocol.call import StreamOptions
from unmask.protocol.fields import Fields

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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
    """Any effort but "none" asks for thinking."""
    return fields.one_of("reasoning_effort", EFFORTS) if "reasoning_effort" in fields.rest else None


def merge_token_limits(fields: Fields) -> str:
    """Leaves the limit under `max_tokens`, and returns the name that the request gave it."""
    if (limit := fields.take("max_completion_tokens", int)) is None:
        return "max_tokens"
    if limit < 1:
        raise fields.error("max_completion_tokens", f"must be at least 1; got {limit}")
    if fields.rest.setdefault("max_tokens", limit) != limit:
        raise fields.error("max_completion_tokens", "and max_tokens differ; send one of them")
    return "max_completion_tokens"


def check_context(param: str, max_tokens: int | None, prompts: Sequence[Prompt], context: int) -> None:
    """`LLM` clips a limit past the context's end. Gateways expect a refusal, and match its first words."""
    longest = max(len(prompt.token_ids) for prompt in prompts)
    if max_tokens is not None and longest + max_tokens > context:
        raise ContextLengthError(
            param,
            f"This model's maximum context length is {context} tokens, but the prompt has {longest} and {param} "
            f"asks for {max_tokens} more",
        )
