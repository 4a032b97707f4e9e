"""From a generating endpoint's URL and body to a `Call`."""

import reprlib

from unmask.engine.engine import Engine
from unmask.errors import ParameterError
from unmask.protocol.call import Call
from unmask.protocol.chat import parse_chat
from unmask.protocol.completions import parse_completion
from unmask.protocol.fields import Fields

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def parse_request(url: str, body: object, engine: Engine, model_name: str) -> Call:
    """Raises `ParameterError`. It changes neither the body nor the engine, so any thread may call it."""
    if url not in (COMPLETIONS, CHAT):
        raise ParameterError("url", f"url must be {COMPLETIONS} or {CHAT}; got {reprlib.repr(url)}")
    parse = parse_chat if url == CHAT else parse_completion
    return parse(Fields.of_request(body, model_name), engine, model_name)
