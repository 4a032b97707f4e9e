"""The server in front of the replicas. It has the single server's key, limits, timeout and drain, but no model.

It passes each request to the replica that Ray's router picks, and the response back.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from types import FrameType
from typing import Any

import uvicorn
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from unmask.config.engine import EngineConfig
from unmask.errors import ParameterError
from unmask.heap import frozen_heap
from unmask.protocol import limits
from unmask.replicas.placement import Placement
from unmask.replicas.serve.replica import ReplicaStatus, RoutingKey, deploy, has_started
from unmask.server.app import ID_HEADERS, build_app
from unmask.server.config import ServerConfig
from unmask.server.http import ServiceError
from unmask.server.routes import API, Endpoint
from unmask.server.run import Server
from unmask.server.service import Job, Service
from unmask.server.supervised import Supervised

logger = logging.getLogger("unmask.server.replicas")  # `unmask serve` shows INFO only under unmask.server

POLL_SECONDS = 0.5
REPORT_SECONDS = 5  # if a replica takes longer, the last reports are kept until Ray has replaced it
# A gateway reads one series of each of these, and takes it for the whole server.
LOAD: dict[str, Callable[[list[float]], float]] = {
    "vllm:num_requests_running": sum,
    "vllm:num_requests_waiting": sum,
    "vllm:kv_cache_usage_perc": fmean,
}
POOL = "vllm:cache_config_info"
KEY_CHARACTERS = 16_384
_CHECKED_BY_THE_FRONT = (b"authorization", b"origin", b"host")
_PASSED = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")


class FrontService(Service):
    """A service with no engine. It answers probes from the replicas' last reports, so they never wait."""

    def __init__(self, config: ServerConfig, engine_config: EngineConfig, replicas: int) -> None:
        super().__init__(config, engine_config.model)
        self.capacity = replicas * (engine_config.max_num_seqs + config.max_queue)
        self.handle: Any = None  # once all replicas have loaded
        self.reports: list[ReplicaStatus] = []  # of those that work

    def ready(self) -> Any:
        if self.draining:
            raise ServiceError(503, "draining", "the server is shutting down")
        if self.handle is None or not self.reports:
            raise ServiceError(503, "loading", "the replicas are still loading")

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        families = self.metrics.families(http=True)
        families.append(GaugeMetricFamily("unmask:replicas", "Replicas that work.", len(self.reports)))
        families += [family for report in self.reports for family in report.metrics]
        return list(joined(families))


class Front(Server):
    service: FrontService

    def __init__(
        self, engine_config: EngineConfig, config: ServerConfig, api_key: str | None, placement: Placement
    ) -> None:
        super().__init__(engine_config, config, api_key)
        self._placement = placement
        self.service = FrontService(config, engine_config, placement.count)
        self.config.app = build_app(self.service, api_key, [Endpoint(own.method, own.path, relay) for own in API])

    def run_until_stopped(self) -> int:
        # With this name, the same command replaces what a killed one left on a cluster.
        self._name = f"unmask-{socket.gethostname()}-{self._listener.getsockname()[1]}"
        with self._listener, deploy(self._name, self._engine_config, self.service.config, self._placement) as handle:
            self._handle = handle
            return super().run_until_stopped()

    async def main_loop(self) -> None:
        count = self._placement.count
        logger.info("loading %d x %s; listening on %s", count, self._engine_config.model, self.url)
        while not (await asyncio.to_thread(has_started, self._name) and await self._poll(strict=True)):
            if self.should_exit:
                return
            await asyncio.sleep(POLL_SECONDS)
        self._loop = asyncio.get_running_loop()
        self.service.handle = self._handle.options(stream=True)
        logger.info("%d x %s", count, self.service.reports[0].description)
        logger.info("serving %s on %s, with %s", self.service.model_name, self.url, self._access)
        watch = asyncio.create_task(self._watch())
        with frozen_heap():
            await uvicorn.Server.main_loop(self)
        watch.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.service.handle is None:
            self.should_exit = True
        else:
            self._loop.call_soon_threadsafe(self._begin_drain)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before = len(self.service.reports)
            if (working := await self._poll()) != before:
                logger.warning("%d of %d replicas work", working, self._placement.count)

    async def _poll(self, strict: bool = False) -> int:
        """Asks each replica for a report, and returns how many work. If `strict`, it raises a failed one's error."""
        try:
            call = self._handle.broadcast("report")
            answers = await call.results_async(timeout_s=REPORT_SECONDS, return_exceptions=True)
        except TimeoutError:
            return len(self.service.reports)
        except RayServeException:  # there is no replica
            answers = []
        reports = [answer for answer in answers if isinstance(answer, ReplicaStatus)]
        for report in reports:
            if strict and report.failure:
                raise report.failure
        self.service.reports = [report for report in reports if not report.failure]
        return len(self.service.reports)


def joined(families: Iterable[Metric]) -> Iterator[Metric]:
    """Joins the replicas' metrics. Counters are not summed, since the sum would fall when a replica is replaced."""
    merged: dict[str, Metric] = {}
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += family.samples
    for name, family in merged.items():
        samples = family.samples
        if name in LOAD:
            each = Metric(name.replace("vllm:", "unmask:replica_"), family.documentation, family.type)
            each.samples = [sample._replace(name=each.name) for sample in samples]
            yield each
            labels = {"model_name": samples[0].labels["model_name"]}
            family.samples = [samples[0]._replace(labels=labels, value=LOAD[name]([s.value for s in samples]))]
        elif name == POOL:
            pages = sum(int(sample.labels["num_gpu_blocks"]) for sample in samples)
            labels = {"block_size": samples[0].labels["block_size"], "num_gpu_blocks": str(pages)}
            family.samples = [samples[0]._replace(labels=labels)]
        yield family


async def relay(request: Request) -> Response:
    scope = {name: request.scope[name] for name in _PASSED}
    named = (b"x-request-id", request.state.request_id.encode())  # so a replica logs a fault under the client's id
    scope["headers"] = [*_without(request.headers.raw, *_CHECKED_BY_THE_FRONT, b"x-request-id"), named]

    async def call(job: Job, body: bytes) -> Response:
        text = await asyncio.to_thread(routing_text, body)
        key = [RoutingKey(text)] if text else []  # with no positional argument, Ray routes by load
        pieces = request.app.state.service.handle.remote(*key, scope=scope, body=body)
        job.cleanup.callback(pieces.cancel)
        return _Relayed(pieces)

    # The body travels as it came, and the replica decodes it.
    opaque = {**request.scope, "headers": _without(request.headers.raw, b"content-encoding")}
    return Supervised(Request(opaque, request.receive), call)


def routing_text(body: bytes) -> str:
    """The start of the prompt, by which Ray picks a replica. It is empty for a bad body, which the replica refuses."""
    try:
        fields = limits.read_json(body)
    except ParameterError:
        return ""
    names = ("input", "instructions", "prompt", "messages")  # the last is read first
    unread, text = [fields.get(name) for name in names] if isinstance(fields, dict) else [], ""
    while unread and len(text) < KEY_CHARACTERS:
        match unread.pop():
            case str(part):
                text += part[:KEY_CHARACTERS]
            case int(token):
                text += f"{token} "
            case list(parts):
                unread += reversed(parts)
            case {"content": inner} | {"text": inner}:
                unread.append(inner)
    return text[:KEY_CHARACTERS].encode(errors="replace").decode()  # Ray cannot send a lone surrogate


class _Relayed(Response):
    def __init__(self, pieces: Any) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for piece in self._pieces:
                message = piece.message
                if message["type"] == "http.response.start":
                    await send({**message, "headers": _without(message["headers"], *ID_HEADERS)})
                    continue
                scope["state"].update(status=piece.status, tokens=piece.tokens)
                await send(message)
                if not message.get("more_body"):
                    return
        except (RayError, RayServeException):
            pass
        raise ServiceError(503, "engine_dead", "the replica failed before the request finished; try again")


def _without(headers: list[tuple[bytes, bytes]], *names: bytes) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0] not in names]
