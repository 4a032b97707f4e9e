"""The ASGI application. Whoever runs it loads the model and passes it to `Service.start`."""

import hmac
import logging
import re
import secrets
import time
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unmask.errors import EngineSleepingError, ParameterError
from unmask.protocol.errors import error_body
from unmask.server.admin import ADMIN
from unmask.server.config import why_foreign
from unmask.server.http import ServiceError, json_response, status_and_body
from unmask.server.routes import API, PROBES, Endpoint
from unmask.server.service import Service

logger = logging.getLogger(__name__)

ID_HEADERS = (b"x-request-id", b"x-typesafe-request-id")  # the second is for the client of typed decisions
_PROBE_PATHS = {probe.path for probe in PROBES}
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


def build_app(service: Service, api_key: str | None = None, api: Sequence[Endpoint] = API) -> Starlette:
    if service.config.enable_admin_routes:
        if not api_key:
            raise ParameterError("api_key", "--enable-admin-routes needs an API key; set UNMASK_API_KEY")
        api = [*api, *ADMIN]
    handlers = dict.fromkeys([ParameterError, ServiceError, EngineSleepingError, HTTPException], _refuse)
    app = Starlette(routes=[*api, *PROBES], exception_handlers=handlers)
    app.router.redirect_slashes = False
    app.state.service = service
    app.add_middleware(Edge, service=service, api_key=api_key)
    if origins := service.config.allowed_origins:  # outside the edge, since a browser's preflight carries no key
        shown = [*map(bytes.decode, ID_HEADERS), "retry-after"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown path, or the wrong method
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return json_response(error_body(error.status_code, message), error.status_code, error.headers)
    status, body = status_and_body(error)
    return json_response(body, status)


class Edge:
    """Every request passes through this. It checks the caller, gives the request an id, and counts its outcome."""

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self._app = app
        self._service = service
        self._key = api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        app = self._refusal(scope["path"], headers) or self._app
        if scope["path"] in _PROBE_PATHS:
            return await app(scope, receive, send)
        arrived, state = time.perf_counter(), scope.setdefault("state", {})
        state["own_id"] = secrets.token_hex(16)  # names the response, since a client's id need not be unique
        state["tokens"] = (0, 0)  # of its prompts and of its answers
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
        except Exception as error:  # noqa: BLE001 - a bug; the client still gets OpenAI's shape
            _, body = status_and_body(error, request_id)
            if "status" not in state:
                await json_response(body, 500)(scope, receive, send_with_id)
            state["status"] = 500
        route = scope["route"].path if "route" in scope else "other"
        self._service.metrics.count_response(route, state["status"])
        if self._service.config.log_requests:
            line = "%s %s %d %.3f s, %d prompt tokens, %d completion tokens"
            logger.info(line, request_id, route, state["status"], time.perf_counter() - arrived, *state["tokens"])

    def _refusal(self, path: str, headers: Headers) -> ASGIApp | None:
        """The response to a caller who may not come in. With a key, origins need no check: no web page knows it."""
        if not self._key:
            reason = why_foreign(headers.get("origin"), headers.get("host"), self._service.config)
            return json_response(error_body(403, reason, code="foreign_origin"), 403) if reason else None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._key)
        if has_key or path in _PROBE_PATHS:
            return None
        body = error_body(401, "send this server's API key as 'Authorization: Bearer KEY'", code="invalid_api_key")
        return json_response(body, 401, {"WWW-Authenticate": "Bearer"})
