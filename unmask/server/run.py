"""Runs the application on uvicorn: listens, loads the model, and drains on a signal."""

import asyncio
import logging
import secrets
import socket
import sys
from types import FrameType

import uvicorn

from unmask.config.engine import EngineConfig
from unmask.config.sampling import SamplingParams
from unmask.entrypoints.async_llm import AsyncLLM
from unmask.errors import EngineDeadError, ModelError, ParameterError
from unmask.models.loading.folder import ModelFolder
from unmask.server.app import build_app
from unmask.server.config import ServerConfig
from unmask.server.service import Service
from unmask.server.supervised import LAST_WORDS_SECONDS
from unmask.signals import die

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 120  # above the idle limits of gateways' pools, so that they never reuse a closing connection
# The longest that the engine's thread and the event loop wait for each other's GIL. A step lets go of it at every
# kernel call, and a busy loop would keep it for this long each time.
SWITCH_SECONDS = 0.0001
QUESTION = {"role": "user", "content": "Hello."}
SYSTEM = {"role": "system", "content": "Be brief."}


class Server(uvicorn.Server):
    """One engine behind HTTP.

    After a signal it drains: it finishes the accepted requests, and keeps listening so that new ones get a 503 rather
    than a refused connection.
    """

    def __init__(self, engine_config: EngineConfig, config: ServerConfig, api_key: str | None = None) -> None:
        self.service = Service(config, engine_config.model)
        self._engine_config = engine_config
        app = build_app(self.service, api_key)
        self._listener = _listen(config.host, config.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._access = "an API key" if api_key else "no API key"
        self._drains: list[asyncio.Task[None]] = []
        settings = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * LAST_WORDS_SECONDS,
        )
        super().__init__(settings)

    def run_until_stopped(self) -> int:
        """Serves until a signal, and returns the exit status: 1 if the engine had failed."""
        interval = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            self.run([self._listener])
            return 1 if self.service.llm and self.service.llm.failure else 0
        finally:
            sys.setswitchinterval(interval)
            self._listener.close()
            if self.service.llm:
                self.service.llm.close()

    async def main_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        logger.info("loading %s; listening on %s", self._engine_config.model, self.url)
        llm = await start_engine(self._engine_config)
        self.service.start(llm)
        logger.info("%s", llm.engine.describe())
        logger.info("serving %s on %s, with %s", self.service.model_name, self.url, self._access)
        await super().main_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.service.llm is None:  # nothing has been accepted, and loading cannot be interrupted
            die(sig)
        self._loop.call_soon_threadsafe(self._begin_drain)

    def _begin_drain(self) -> None:
        seconds = 0 if self._drains else self.service.config.drain_timeout
        if seconds:
            logger.info("finishing the accepted requests, for up to %g s; a second signal ends them now", seconds)
        self._drains.append(asyncio.create_task(self._drain(seconds)))

    async def _drain(self, seconds: float) -> None:
        await self.service.drain(seconds)
        self.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        message = f"cannot listen on {host} port {port}: {error.strerror}; choose another --host or --port"
        raise ParameterError("port", message) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited; a stream's small pieces must not wait
    return listener


async def start_engine(config: EngineConfig) -> AsyncLLM:
    """Loads the engine and tries one request on it. Raises `ModelError` if that fails."""
    await asyncio.to_thread(_check_chat_template, config)
    llm = await asyncio.to_thread(AsyncLLM, **vars(config))
    llm.freeze_heap()
    if fault := await _first_request_fault(llm):
        llm.close()
        raise ModelError(f"{config.model} cannot answer a request with default settings: {fault}")
    return llm


def _check_chat_template(config: EngineConfig) -> None:
    """Refuses a template that fails on a plain question, since every chat would get a 400. It loads no weights."""
    folder = ModelFolder.find(config.model, config.revision)
    tokenizer = folder.with_tokenizer(config.tokenizer, config.tokenizer_revision, config.chat_template).tokenizer
    if tokenizer is None or not tokenizer.pretrained.chat_template:
        return
    for chat in ([SYSTEM, QUESTION], [QUESTION]):  # some templates need a system turn, and some refuse it
        try:
            tokenizer.render(chat)
            return
        except ParameterError as error:
            cause = error
    raise ModelError(f"a chat of one question fails ({cause}); give a template that works with --chat-template")


async def _first_request_fault(llm: AsyncLLM) -> str | None:
    """Generates one token, and says what failed, if anything. Its own seed and salt leave later requests alone."""
    params = SamplingParams(max_tokens=1, seed=0, cache_salt=secrets.token_hex())
    try:
        (output,) = [each async for each in llm.generate("Hi" if llm.engine.tokenizer else [1], params, report="final")]
    except (ParameterError, EngineDeadError) as error:
        return str(error)
    error_text = output.outputs[0].error
    return error_text and f"{error_text}. Check its files, --dtype and --quantization, and any mixin or processor"
