"""JSON responses, server-sent events, and the failures that are not a request's own fault."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unmask.protocol.errors import Json, error_body

DONE = b"data: [DONE]\n\n"
_ENCODER = json.JSONEncoder(separators=(",", ":"))  # ASCII: no client takes a character of the text for a line's end


class ServiceError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, message, code=code)


def encode(body: Json) -> bytes:
    return _ENCODER.encode(body).encode()


def encode_large(body: Json) -> bytes:
    """Slower than `encode`, but other threads run meanwhile."""
    return "".join(_ENCODER.iterencode(body)).encode()


def json_response(body: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**(headers or {}), **({"Retry-After": "1"} if status == 503 else {})}
    return Response(body if isinstance(body, bytes) else encode(body), status, headers, "application/json")


def events(bodies: Iterable[Json], large: bool = False) -> bytes:
    return b"".join(b"data: %s\n\n" % (encode_large if large else encode)(body) for body in bodies)


class EventStream(Response):
    """Unlike Starlette's streaming response, it leaves watching the connection to `Supervised`."""

    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        super().__init__(
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type="text/event-stream"
        )
        del self.headers["content-length"]
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for piece in self._pieces:
            if piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": DONE})
