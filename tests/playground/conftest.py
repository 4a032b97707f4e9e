import shutil

import pytest

from tests.diffusion_gemma import tiny
from tests.playground.support import PATIENCE, serving
from unmask.entrypoints.async_llm import AsyncLLM

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
QUIET += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    gemma = tiny.build(tmp_path_factory.mktemp("gemma"), vocab_size=288, max_position_embeddings=4096)
    tiny.byte_tokenizer(tiny.SPECIAL, ordinary=("yes", "no")).save(str(gemma / "tokenizer.json"))
    options = {"device": "cpu", "backend": "cpu", "num_pages": 256}
    with (
        AsyncLLM("demo-reasoning", **options) as reasoning,
        AsyncLLM("demo", **options) as demo,
        AsyncLLM(gemma, max_model_len=4096, **options) as vision,
    ):
        yield {"demo-reasoning": reasoning, "demo": demo, "gemma": vision}


@pytest.fixture(scope="package")
def url(models):
    with serving(models) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop on this thread, so it must not outlive its module."""
    api = pytest.importorskip("playwright.sync_api", reason="driving the page needs the playwright package")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    api.expect.set_options(timeout=PATIENCE * 1000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, url):
    """The playground, open. A test fails if the page asks for anything but its own server, or a script fails."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 860}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        own = (f"{url}/", f"blob:{url}/", "data:")
        context.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
        page = context.new_page()
        page.on("websocket", lambda opened: faults.append(opened.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        yield page
    assert faults == []
