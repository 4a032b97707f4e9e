"""From a generating endpoint's URL and body to a `Call`."""

import reprlib

from unmask.engine.engine import Engine
from unmask.errors import ParameterError
from unmask.protocol.call import Call
from unmask.protocol.chat import parse_chat
from unmask.protocol.completions import parse_completion
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def may_compile(body: object) -> bool:
    """Whether `parse_request` may have to compile a grammar, which can take seconds."""
    return isinstance(body, dict) and any(body.get(name) for name in ("response_format", "structured_outputs", "tools"))


def parse_request(
    url: str,
    body: object,
    engine: Engine,
    model_name: str,
    defaults: Json | None = None,
    trust_chat_template: bool = False,
) -> Call:
    """Raises `ParameterError`. It changes neither the body nor the engine, so any thread may call it.

    `defaults` are fields of `SamplingParams`, for what the body leaves out.
    """
    if url not in (COMPLETIONS, CHAT):
        raise ParameterError("url", f"url must be {COMPLETIONS} or {CHAT}; got {reprlib.repr(url)}")
    parse = parse_chat if url == CHAT else parse_completion
    fields = Fields.of_request(body, model_name, trust_chat_template)
    unset = {name: value for name, value in (defaults or {}).items() if name not in fields.rest}
    return parse(fields, engine, model_name, unset)
