import asyncio
import shutil
import threading
from contextlib import aclosing

import pytest

from tests.diffusion_gemma import tiny
from tests.playground.support import PATIENCE, serving, visiting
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
    with serving(models) as site:
        yield site.url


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
    with visiting(browser, url) as opened:
        yield opened


class Gate:
    """While it is shut, an answer waits after its first step and a decision before it, however slow the browser is."""

    def __init__(self):
        self.is_shut = False
        self.abandoned = threading.Semaphore(0)  # counts the requests that were cancelled as they waited

    async def passed(self):
        try:
            while self.is_shut:
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.abandoned.release()
            raise


@pytest.fixture
def gate(monkeypatch):
    gate, generate, run_rounds = Gate(), AsyncLLM.generate, AsyncLLM.run_rounds

    async def gated_generate(*arguments, **options):
        async with aclosing(generate(*arguments, **options)) as outputs:
            async for output in outputs:
                yield output
                await gate.passed()

    async def gated_rounds(*arguments):
        await gate.passed()
        return await run_rounds(*arguments)

    monkeypatch.setattr(AsyncLLM, "generate", gated_generate)
    monkeypatch.setattr(AsyncLLM, "run_rounds", gated_rounds)
    yield gate
    gate.is_shut = False
