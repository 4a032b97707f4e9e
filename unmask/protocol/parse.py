"""From a generating endpoint's URL and body to a `Call`."""

import reprlib
from collections.abc import Callable

from unmask.engine.inputs.processor import InputProcessor
from unmask.errors import ParameterError
from unmask.protocol.call import Call
from unmask.protocol.chat import ChatCall
from unmask.protocol.completions import CompletionCall
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields
from unmask.protocol.responses.request import ResponsesCall

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
_CALLS: dict[str, Callable[..., Call]] = {COMPLETIONS: CompletionCall, CHAT: ChatCall, RESPONSES: ResponsesCall}


def may_compile(body: object) -> bool:
    """Whether `parse_request` may have to compile a grammar, which can take seconds."""
    names = ("response_format", "text", "structured_outputs", "tools")
    return isinstance(body, dict) and any(body.get(name) for name in names)


def parse_request(
    url: str,
    body: object,
    inputs: InputProcessor,
    model_name: str,
    defaults: Json | None = None,
    trust_chat_template: bool = False,
) -> Call:
    """Checks a request to a generating endpoint, and raises `ParameterError` if it is refused.

    `defaults` are fields of `SamplingParams`, for what the body leaves out. Any thread may call this.
    """
    if not isinstance(url, str) or url not in _CALLS:
        raise ParameterError("url", f"url must be one of {', '.join(_CALLS)}; got {reprlib.repr(url)}")
    fields = Fields.of_request(body, model_name, trust_chat_template)
    unset = {name: value for name, value in (defaults or {}).items() if name not in fields.rest}
    return _CALLS[url](fields, inputs, model_name, unset)
