"""OpenAI's error shape, and the names that its errors give."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unmask.errors import ContextLengthError, ParameterError

Json = dict[str, Any]


class UnknownModelError(ParameterError):
    """A request names a model other than the one that is served."""


class BodyTooLargeError(ParameterError):
    """A request's body is past the limit on its size."""


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "authentication_error" if status == 401 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: ParameterError) -> tuple[int, Json]:
    """The status and body of a refusal. It is never a 5xx, after which a gateway would stop using the server."""
    status, code = _KINDS.get(type(error), (400, None))
    return status, error_body(status, str(error), error.param[:200], code)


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


_KINDS: dict[type, tuple[int, str | None]] = {
    ContextLengthError: (400, "context_length_exceeded"),
    UnknownModelError: (404, "model_not_found"),
    BodyTooLargeError: (413, "request_too_large"),
}
