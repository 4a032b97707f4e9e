"""The playground's server, on a thread, and a visitor's actions."""

import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

PATIENCE = 30  # seconds; only a failing test waits for this long
MARKUP = "<img src=x><b>b</b> **m** $x$ ${7*7} {{value}} @children &lt; </script> \"'\\"


@dataclass(frozen=True)
class Site:
    port: int
    server: Any

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def drop_connections(self):
        for connection in list(self.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)


@contextmanager
def serving(models, port=0):
    from unmask.playground.run import build_server

    with socket.create_server(("127.0.0.1", port)) as listener:
        server = build_server(models)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Site(listener.getsockname()[1], server)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def visiting(browser, url, stored=None):
    """The playground, open. A test fails if the page asks for anything but its own server, or a script fails."""
    faults = []
    origin = {"origin": url, "localStorage": [{"name": k, "value": v} for k, v in (stored or {}).items()]}
    state = {"origins": [origin]} if stored else None
    with browser.new_context(viewport={"width": 1280, "height": 860}, storage_state=state) as context:
        context.set_default_timeout(PATIENCE * 1000)
        own = (f"{url}/", f"blob:{url}/", "data:")
        context.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        page = context.new_page()
        page.on("websocket", lambda opened: faults.append(opened.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        yield page
    assert faults == []


def tab(page, name, delay=None):
    page.get_by_role("tab", name=name).click()
    opened = page.locator(f"#{name.lower()}")
    if delay is not None:
        slow_motion(opened).fill(str(delay))
    return opened


def slow_motion(scope):
    return scope.get_by_label("number input for Slow motion")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def answer_question(scope, button, agree):
    """Presses a button that asks before it deletes."""
    asked = []
    scope.page.once(
        "dialog", lambda dialog: (asked.append(dialog.message), dialog.accept() if agree else dialog.dismiss())
    )
    press(scope, button)
    assert "cannot be undone" in asked[0]


def unfold(scope, title):
    scope.get_by_role("button", name=title).click()


def field(scope, name):
    return scope.get_by_label(re.compile(rf"^\s*{re.escape(name)}(?![\w-])")).and_(scope.locator(":not([type=radio])"))


def radio(scope, name):
    return scope.get_by_role("radio", name=name, exact=True)


def send(chat, text):
    """Returns once the turn is stored."""
    from playwright.sync_api import expect

    before = chat.page.evaluate("playground.chat()")
    field(chat, "Message").fill(text)
    press(chat, "Send")
    chat.page.wait_for_function("before => playground.chat() !== before", arg=before)
    expect(field(chat, "Message")).to_have_value("")


def exported(card, link="Export JSON"):
    with card.page.expect_download() as download:
        card.get_by_role("link", name=link).click()
    return json.loads(download.value.path().read_text())
