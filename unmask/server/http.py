"""JSON responses, server-sent events, and what a client is told when its request fails."""

import json
import logging
import re
from collections.abc import AsyncIterator, Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unmask.errors import EngineDeadError, EngineSleepingError, ParameterError
from unmask.protocol.errors import Json, error_body, error_response
from unmask.protocol.parse import RESPONSES

logger = logging.getLogger(__name__)

DONE = b"data: [DONE]\n\n"
# It writes only ASCII, since some clients take characters such as U+2028 for the end of an event's line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class ServiceError(Exception):
    """A failure that is not the request's fault, such as a full queue or a timeout."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, message, code=code)


def status_and_body(error: Exception, request_id: str = "") -> tuple[int, Json]:
    """The reply to a request that raised this. An unexpected error is a bug, which is logged under the request's id."""
    if isinstance(error, ParameterError):
        return error_response(error)
    if isinstance(error, ServiceError):
        return error.status, error.body
    if isinstance(error, EngineDeadError):
        return 503, error_body(503, str(error), code="engine_dead")
    if isinstance(error, EngineSleepingError):
        return 503, error_body(503, str(error), code="sleeping")
    logger.error("Request %s failed", request_id, exc_info=error)
    return 500, error_body(500, f"the server failed; its log has the cause, under the id {request_id}")


def encode(body: Json) -> bytes:
    return _ENCODER.encode(body).encode()


def encode_large(body: Json) -> bytes:
    """Like `encode`, but it lets other threads run meanwhile, and is slower for that."""
    return "".join(_ENCODER.iterencode(body)).encode()


def json_response(body: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    headers = {**(headers or {}), **({"Retry-After": "1"} if status == 503 else {})}
    return Response(body if isinstance(body, bytes) else encode(body), status, headers, "application/json")


def events(bodies: Iterable[Json], large: bool = False) -> bytes:
    """One server-sent event for each body. The Responses API's bodies have a `type`, which names their event."""
    pieces = []
    for body in bodies:
        name = b"event: %s\n" % body["type"].encode() if "type" in body else b""
        pieces.append(b"%sdata: %s\n\n" % (name, (encode_large if large else encode)(body)))
    return b"".join(pieces)


def failure_events(path: str, body: Json, first_piece: bytes, last_piece: bytes) -> bytes:
    """The events that end a stream with an error.

    It works from the first and last bytes that were sent, since the listener in front of replicas knows nothing else.
    """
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
    """Sends server-sent events. Unlike Starlette's streaming response, it leaves disconnects to `Supervised`."""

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
