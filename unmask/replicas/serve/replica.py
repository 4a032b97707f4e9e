"""One engine under Ray Serve: the single server's application, called through Ray instead of a socket."""

import asyncio
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message, Scope

from unmask.config.engine import EngineConfig
from unmask.replicas.internals import confine_replica_port
from unmask.replicas.placement import REFUSALS
from unmask.server.app import build_app
from unmask.server.config import ServerConfig
from unmask.server.run import SWITCH_SECONDS, start_engine
from unmask.server.service import Service


@dataclass(frozen=True, slots=True)
class RoutingKey:
    """Ray's router looks for a `prompt` among a call's positional arguments."""

    prompt: str


@dataclass(frozen=True, slots=True)
class Piece:
    message: Message  # of an ASGI response
    status: int  # the response's outcome so far, since a stream can fail after its header


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    metrics: list[Metric]
    description: str = ""
    failure: Exception | None = None


class Replica:
    async def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:  # type: ignore[misc]
        """Loads the engine. Ray Serve awaits a constructor, and sends no request before it returns."""
        confine_replica_port()
        self._id = serve.get_replica_context().replica_id.unique_id
        self._service = Service(replace(config, log_requests=False, allowed_origins=()), engine_config.model)
        self._app = build_app(self._service)
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusal: Exception | None = None
        self._reported = False
        if engine_config.seed is not None:  # or else two replicas would give equal requests the same draws
            engine_config = replace(engine_config, seed=engine_config.seed ^ serve.get_replica_context().rank.rank)
        try:
            self._service.start(await start_engine(engine_config))
        except REFUSALS as error:
            self._refusal = error  # raised here, it would reach the command only as the text of a traceback
        sys.setswitchinterval(SWITCH_SECONDS)

    async def __call__(self, *key: RoutingKey, scope: Scope, body: bytes) -> AsyncIterator[Piece]:
        """Runs one HTTP request, and yields its response. Cancelling the call counts as a disconnect."""
        pieces: asyncio.Queue[Piece | None] = asyncio.Queue()
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        state = scope.setdefault("state", {})

        async def send(message: Message) -> None:
            pieces.put_nowait(Piece(message, state["status"]))

        self._tasks.add(task := asyncio.create_task(self._app(scope, inbox.get, send)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while piece := await pieces.get():
                yield piece
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    async def report(self) -> ReplicaStatus:
        self._reported, llm = True, self._service.llm
        if llm is None or llm.failure:
            return ReplicaStatus([], failure=ChildProcessError(llm.failure) if llm else self._refusal)
        own = self._service.metrics.families(http=False)  # the front counts the responses
        for family in own:
            family.samples = [s._replace(labels=s.labels | {"replica": self._id}) for s in family.samples]
        return ReplicaStatus(own, llm.engine.describe())

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises. One that could not load is kept until it has reported why."""
        if self._refusal and self._reported:
            raise self._refusal
        if self._service.llm and self._service.llm.failure:
            raise ChildProcessError(self._service.llm.failure)
