"""Runs a request that does work: admits it, reads its body, and handles timeouts, disconnects and errors."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import zstandard
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unmask.errors import ParameterError
from unmask.protocol import limits
from unmask.protocol.errors import Json
from unmask.server.http import ServiceError, failure_events, json_response, status_and_body
from unmask.server.service import Job, Service

Handler = Callable[[Job, bytes], Awaitable[Response]]  # takes the request's body
DISCONNECTED = 499  # nginx's status for it; only metrics and logs show it
LAST_WORDS_SECONDS = 5  # how long we try to send an error to a client that has stopped reading


class Supervised(Response):
    """Runs a handler and sends its response, with one timeout and one place in the queue for both."""

    def __init__(self, request: Request, handler: Handler) -> None:
        super().__init__()
        self._request = request
        self._handler = handler
        self._first_piece = b""
        self._last_piece: bytes | None = None  # None until the response has started

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def tracked_send(message: Message) -> None:
            await send(message)
            self._last_piece = piece = message.get("body", b"")
            self._first_piece = self._first_piece or piece

        try:
            with Service.of(self._request).admit(self._request) as job:
                return await self._run(job, scope, receive, tracked_send)
        except Exception as error:  # noqa: BLE001 - it may come in the middle of a stream, where no one else can reply
            status, body = status_and_body(error, self._request.state.request_id)
        self._request.state.status = status  # for the metrics, since a stream's header has already said 200
        with suppress(TimeoutError):
            await asyncio.wait_for(self._send_error(status, body, scope, receive, send), LAST_WORDS_SECONDS)

    async def _run(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        raw = None
        try:
            async with job.deadline:
                raw = await _read_body(self._request)
                job.cleanup.callback(asyncio.create_task(_interrupt_on_disconnect(job, receive)).cancel)
                response = await self._handler(job, raw)
                await response(scope, receive, send)
        except ClientDisconnect:
            raise _disconnected() from None
        except TimeoutError:
            status, late = (408, "the body did not arrive") if raw is None else (504, "the request did not finish")
            message = f"{late} within the request timeout of {job.service.config.request_timeout:g} s"
            raise job.interruption or ServiceError(status, "timeout", message) from None

    async def _send_error(self, status: int, body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        if self._last_piece is not None:
            ending = failure_events(scope["path"], body, self._first_piece, self._last_piece)
            await send({"type": "http.response.body", "body": ending})
        else:
            await json_response(body, status)(scope, receive, send)


async def _read_body(request: Request) -> bytes:
    limits.check_body_size(int(request.headers.get("content-length", 0)))
    pieces, size = [], 0
    async for piece in request.stream():
        limits.check_body_size(size := size + len(piece))
        pieces.append(piece)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):
        raise ParameterError("Content-Encoding", f"Content-Encoding {encoding[:40]!r} is not offered; zstd is")
    return await asyncio.to_thread(_decompress, b"".join(pieces)) if encoding == "zstd" else b"".join(pieces)


def _decompress(raw: bytes) -> bytes:
    """Unpacks a zstd body, and stops as soon as it is past the limit on a body's size."""
    try:
        body = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True).read(limits.MAX_BODY_BYTES + 1)
    except zstandard.ZstdError as error:
        raise ParameterError("body", f"the body is not valid zstd: {error}") from None
    limits.check_body_size(len(body))
    return body


async def _interrupt_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.interrupt(_disconnected())


def _disconnected() -> ServiceError:
    return ServiceError(DISCONNECTED, "disconnected", "the client has gone")
