"""What every request passes through: its id, the check of who sent it, and the count of its outcome."""

import hmac
import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unmask.protocol.errors import Json, error_body
from unmask.server.config import why_foreign
from unmask.server.http import json_response
from unmask.server.service import Service

logger = logging.getLogger(__name__)

PROBES = frozenset({"/health", "/ready", "/metrics"})  # they need no key, and are neither counted nor logged
ID_HEADERS = (b"x-request-id", b"x-typesafe-request-id")  # the second is for the client of typed decisions
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


def report_bug(request_id: str) -> Json:
    """Logs the exception that is being handled, and returns an error body with the id to look for in the log."""
    logger.exception("Request %s failed", request_id)
    return error_body(500, f"the server failed; its log has the cause, under the id {request_id}")


class Edge:
    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app = app
        self._service = service
        self._key = api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        app = self._refusal(scope["path"], headers) or self._app
        if scope["path"] in PROBES:
            return await app(scope, receive, send)
        arrived, state = time.perf_counter(), scope.setdefault("state", {})
        state["own_id"] = secrets.token_hex(16)  # a client's id need not be unique
        given = headers.get("x-request-id", "")
        request_id = state["request_id"] = given if _REQUEST_ID.fullmatch(given) else state["own_id"]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                message["headers"] = [*message["headers"], *((name, request_id.encode()) for name in ID_HEADERS)]
            await send(message)

        await self._service.take_turn()
        try:
            await app(scope, receive, send_with_id)
        except Exception:  # noqa: BLE001 - a bug; the client still gets OpenAI's shape
            body = report_bug(request_id)
            if "status" not in state:
                await json_response(body, 500)(scope, receive, send_with_id)
            state["status"] = 500
        route = scope["route"].path if "route" in scope else "other"
        self._service.metrics.count_response(route, state["status"])
        if self._service.config.log_requests:
            logger.info("%s %s %d %.3f s", request_id, route, state["status"], time.perf_counter() - arrived)

    def _refusal(self, path: str, headers: Headers) -> ASGIApp | None:
        """The response for a request that may not come in. No web page knows the key, so a key is the whole check."""
        if not self._key:
            reason = why_foreign(headers.get("origin"), headers.get("host"), self._service.config)
            return json_response(error_body(403, reason, code="foreign_origin"), 403) if reason else None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key)
        if has_key or path in PROBES:
            return None
        body = error_body(401, "send this server's API key as 'Authorization: Bearer KEY'", code="invalid_api_key")
        return json_response(body, 401, {"WWW-Authenticate": "Bearer"})
