"""Loads the models and serves the page, to this machine alone."""

import asyncio
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from unmask.engine.inputs.images import MAX_BYTES
from unmask.entrypoints.async_llm import AsyncLLM
from unmask.errors import ParameterError
from unmask.heap import frozen_heap
from unmask.playground.page import build_page
from unmask.playground.playback import Models, warm_up

HOST = "127.0.0.1"
# Fonts that the visitor's machine has, so that none is fetched.
SANS = [gr.themes.Font(name) for name in ("system-ui", "sans-serif")]
MONO = [gr.themes.Font(name) for name in ("ui-monospace", "Menlo", "Consolas", "monospace")]
# Gradio's own greys and accents fall short of WCAG's contrast of 4.5 to 1 for text, and 3 to 1 for a control's edge.
THEME = gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=SANS, font_mono=MONO).set(
    body_text_color_subdued="*neutral_600",
    body_text_color_subdued_dark="*neutral_300",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    checkbox_border_color="*neutral_500",
    checkbox_border_color_dark="*neutral_400",
    checkbox_border_color_hover="*neutral_600",
    checkbox_border_color_hover_dark="*neutral_300",
    checkbox_border_color_focus_dark="*neutral_300",
    checkbox_border_color_selected="*primary_600",
    checkbox_border_color_selected_dark="*primary_400",
    input_border_color="*neutral_500",
    input_border_color_dark="*neutral_400",
    input_border_color_focus="*primary_600",
    input_border_color_focus_dark="*primary_400",
    button_primary_background_fill="*primary_600",
    button_primary_background_fill_hover="*primary_700",
)


def serve(names: Sequence[str], port: int, options: Mapping[str, Any]) -> None:
    """Runs until a signal ends it."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise ParameterError("port", f"cannot listen on port {port}: {error.strerror}; choose another --port") from None
    with listener, ExitStack() as stack:
        models = {}
        for number, name in enumerate(dict.fromkeys(names), 1):
            # The limit counts memory that earlier engines took, so it grows with each model.
            share = {"gpu_memory_utilization": options["gpu_memory_utilization"] * number / len(set(names))}
            models[name] = stack.enter_context(AsyncLLM(name, **{**options, **share}))
            print(models[name].engine.describe(), file=sys.stderr)
        asyncio.run(warm_up(models))
        stack.enter_context(frozen_heap())
        server = build_server(models)
        print(f"The playground is at http://{HOST}:{listener.getsockname()[1]}; Ctrl-C ends it.", file=sys.stderr)
        server.run([listener])


def build_server(models: Models) -> uvicorn.Server:
    """Mounted rather than launched, so that nothing in the environment can open a share link or another address."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(OwnPageOnly)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])  # against DNS rebinding
    gr.mount_gradio_app(
        app,
        build_page(models),
        "/",
        server_name=HOST,
        max_file_size=MAX_BYTES,
        footer_links=[],
        run_history=False,
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
        theme=THEME,
        css=Path(__file__).with_name("style.css").read_text(),
        head=f"<script>{Path(__file__).with_name('browser.js').read_text()}</script>",
    )
    return _Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=10))


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An open page holds a stream that never ends, so hang up rather than wait for it."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


class OwnPageOnly:
    """Refuses a request that a page of another origin made, unless it is a link to the playground.

    Gradio only hides its reply from such a page. It still runs the request, and it trusts every port of localhost.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and _is_from_another_site(Headers(scope=scope), scope["path"]):
            app = PlainTextResponse("The playground answers only its own page. Open it in a window of its own.", 403)
        await app(scope, receive, send)


def _is_from_another_site(headers: Headers, path: str) -> bool:
    if "origin" in headers:
        return headers["origin"].partition("://")[2] != headers.get("host")
    # A browser sends no origin for an image, a frame or a link, but it says whether another site asked.
    is_link = path == "/" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
