"""Keeps other sites' pages from using the playground through the visitor's browser."""

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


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
