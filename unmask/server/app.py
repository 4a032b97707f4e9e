"""Builds the ASGI application. Whoever runs it loads the model and passes it to `Service.start`."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from unmask.errors import ParameterError
from unmask.protocol import error_body, error_response
from unmask.server.edge import ID_HEADERS, Edge
from unmask.server.http import ServiceError, json_response
from unmask.server.routes import api, probes
from unmask.server.service import Service


def build_app(service: Service, api_key: str | None = None) -> FastAPI:
    app = FastAPI(title="unmask", openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(probes)
    app.include_router(api)
    for kind in (ParameterError, ServiceError, HTTPException):
        app.exception_handler(kind)(_refuse)
    app.add_middleware(Edge, service=service, api_key=api_key)
    if origins := service.config.allowed_origins:  # outside the edge, since a browser's preflight carries no key
        shown = [*map(bytes.decode, ID_HEADERS), "retry-after"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown
        )
    return app


async def _refuse(request: Request, error: ParameterError | ServiceError | HTTPException) -> Response:
    if isinstance(error, ParameterError):
        status, body = error_response(error)
        return json_response(body, status)
    if isinstance(error, ServiceError):
        return json_response(error.body, error.status)
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    return json_response(error_body(error.status_code, message), error.status_code, error.headers)
