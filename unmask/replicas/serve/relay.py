"""Passes a request to the replica that Ray's router picks, and its response back."""

import asyncio
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.replicas.serve.replica import RoutingKey
from unmask.server.app import ID_HEADERS
from unmask.server.http import ServiceError
from unmask.server.service import Job
from unmask.server.supervised import Supervised

KEY_CHARACTERS = 16_384
_CHECKED_BY_THE_FRONT = (b"authorization", b"origin", b"host")
_PASSED = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")


async def relay(request: Request) -> Response:
    scope = {name: request.scope[name] for name in _PASSED}
    named = (b"x-request-id", request.state.request_id.encode())  # so a replica logs a fault under the client's id
    scope["headers"] = [*_without(request.headers.raw, *_CHECKED_BY_THE_FRONT, b"x-request-id"), named]

    async def call(job: Job, body: bytes) -> Response:
        text = await asyncio.to_thread(routing_text, body)
        key = [RoutingKey(text)] if text else []  # with no positional argument, Ray routes by load
        pieces = request.app.state.service.handle.remote(*key, scope=scope, body=body)
        job.cleanup.callback(pieces.cancel)
        return _Relayed(pieces)

    # The body travels as it came, and the replica decodes it.
    opaque = {**request.scope, "headers": _without(request.headers.raw, b"content-encoding")}
    return Supervised(Request(opaque, request.receive), call)


def routing_text(body: bytes) -> str:
    """The start of the prompt, by which Ray picks a replica. It is empty for a bad body, which the replica refuses."""
    try:
        fields = limits.read_json(body)
    except ParameterError:
        return ""
    names = ("input", "instructions", "prompt", "messages")  # the last is read first
    unread, text = [fields.get(name) for name in names] if isinstance(fields, dict) else [], ""
    while unread and len(text) < KEY_CHARACTERS:
        match unread.pop():
            case str(part):
                text += part[:KEY_CHARACTERS]
            case int(token):
                text += f"{token} "
            case list(parts):
                unread += reversed(parts)
            case {"content": inner} | {"text": inner}:
                unread.append(inner)
    return text[:KEY_CHARACTERS].encode(errors="replace").decode()  # Ray cannot send a lone surrogate


class _Relayed(Response):
    def __init__(self, pieces: Any) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for piece in self._pieces:
                message = piece.message
                if message["type"] == "http.response.start":
                    await send({**message, "headers": _without(message["headers"], *ID_HEADERS)})
                    continue
                scope["state"]["status"] = piece.status
                await send(message)
                if not message.get("more_body"):
                    return
        except (RayError, RayServeException):
            pass
        raise ServiceError(503, "engine_dead", "the replica failed before the request finished; try again")


def _without(headers: list[tuple[bytes, bytes]], *names: bytes) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0] not in names]
