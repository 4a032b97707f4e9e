"""Runs a request that does work: admission, the body's limit, the timeout, disconnects and errors."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import zstandard
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from unmask.entrypoints.async_llm import EngineDeadError
from unmask.errors import ParameterError
from unmask.protocol import error_response, limits
from unmask.protocol.errors import Json
from unmask.server.edge import report_bug
from unmask.server.http import ServiceError, failure_events, json_response
from unmask.server.service import Job, Service

Handler = Callable[[Job, bytes], Awaitable[Response]]  # takes the request's body
DISCONNECTED = 499  # nginx's status for it; only metrics and logs show it
LAST_WORDS_SECONDS = 5  # for a client that has stopped reading to take an error


class Supervised(Response):
    """A route returns this, so that one scope covers its handler and the sending of what that returns."""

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
            with Service.of(self._request).admit() as job:
                return await self._run(job, scope, receive, tracked_send)
        except ParameterError as error:
            status, body = error_response(error)
        except EngineDeadError as error:
            status, body = 503, ServiceError(503, "engine_dead", str(error)).body
        except ServiceError as error:
            status, body = error.status, error.body
        except Exception:  # noqa: BLE001 - a bug, which may come in the middle of a stream
            status, body = 500, report_bug(self._request.state.request_id)
        self._request.state.status = status  # a stream's header has said 200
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
    """The limit on a body's size is on what it unpacks to."""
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
