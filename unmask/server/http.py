"""JSON responses, server-sent events, and the failures that are not a request's own fault."""

import json
import re
from collections.abc import AsyncIterator, Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unmask.protocol.errors import Json, error_body
from unmask.protocol.parse import RESPONSES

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
    """Only the Responses API's bodies have a `type`, which is also their event's name."""
    pieces = []
    for body in bodies:
        name = b"event: %s\n" % body["type"].encode() if "type" in body else b""
        pieces.append(b"%sdata: %s\n\n" % (name, (encode_large if large else encode)(body)))
    return b"".join(pieces)


def ending(path: str) -> bytes:
    return b"" if path == RESPONSES else DONE


def failure_events(path: str, body: Json, first_piece: bytes, last_piece: bytes) -> bytes:
    """Ends a stream with an error. The front of several replicas knows a stream only by the bytes that it relayed."""
    if path != RESPONSES:
        return events([body]) + DONE
    last = re.search(rb'"sequence_number":(\d+)}\n\n$', last_piece[-64:])
    number = int(last[1]) + 1 if last else 0
    # OpenAI's client raises on the nested error, and its event type has the fields at the top.
    bodies = [body["error"] | body | {"type": "error", "sequence_number": number}]
    if created := re.match(rb"event: response.created\ndata: (.+)", first_piece):
        error = {"code": "server_error", "message": body["error"]["message"]}
        response = json.loads(created[1])["response"] | {"status": "failed", "error": error}
        bodies.append({"type": "response.failed", "response": response, "sequence_number": number + 1})
    return events(bodies)


class EventStream(Response):
    """Unlike Starlette's streaming response, it leaves watching the connection to `Supervised`."""

    def __init__(self, pieces: AsyncIterator[tuple[bytes, bool]]) -> None:
        """Each piece says if it is the last, since a client may hang up as soon as it has read that one."""
        super().__init__(
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type="text/event-stream"
        )
        del self.headers["content-length"]
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for piece, last in self._pieces:
            if piece or last:
                await send({"type": "http.response.body", "body": piece, "more_body": not last})
