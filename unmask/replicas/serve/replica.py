"""One engine under Ray Serve: the single server's application, called through Ray instead of a socket.

`deploy` describes the replicas to Ray Serve, which places, watches, replaces and routes to them.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from prometheus_client.core import Metric
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import ApplicationStatus, LoggingConfig
from starlette.types import Message, Scope

from unmask.config.engine import EngineConfig
from unmask.replicas.cluster import REFUSALS, place
from unmask.replicas.internals import ROUTER, ROUTER_ACTOR, confine_replica_port
from unmask.replicas.placement import Placement
from unmask.server.app import build_app
from unmask.server.config import ServerConfig
from unmask.server.run import SWITCH_SECONDS, start_engine
from unmask.server.service import Service

IMBALANCE = 8  # requests by which the busiest replica may lead the idlest, before load counts for more than prefixes
REMEMBERED_CHARACTERS = 4_000_000  # of each replica's prompts
QUIET = LoggingConfig(log_level="ERROR", enable_access_log=False)
CONTROLLER = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}}  # it warns about its own calls to Ray


@dataclass(frozen=True, slots=True)
class RoutingKey:
    """Ray's router looks for a `prompt` among a call's positional arguments."""

    prompt: str


@dataclass(frozen=True, slots=True)
class Piece:
    message: Message  # of an ASGI response
    status: int  # the response's outcome so far, since a stream can fail after its header
    tokens: tuple[int, int]  # of its prompts and of its answers so far, for the log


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
            pieces.put_nowait(Piece(message, state["status"], state["tokens"]))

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


def has_started(name: str) -> bool:
    application = serve.status().applications[name]
    if application.status == ApplicationStatus.DEPLOY_FAILED:
        cause = application.deployments[Replica.__name__].message.strip().splitlines()[-1]
        raise ChildProcessError(f"the replicas could not start: {cause}")
    return application.status == ApplicationStatus.RUNNING


@contextmanager
def deploy(name: str, engine_config: EngineConfig, config: ServerConfig, placement: Placement) -> Iterator[Any]:
    """Starts the replicas, and gives their handle at once. They have no route, so Ray's proxies cannot reach them."""
    private = placement.ray_address is None and not ray.is_initialized()  # then all of Ray ends with the block
    with place(engine_config, placement) as (cpus, gpus):
        replicas = serve.deployment(Replica).options(
            num_replicas=placement.count,
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            max_ongoing_requests=2**30,  # an engine has its own queue, and says when that is full
            request_router_config=_router(engine_config),
            max_constructor_retry_count=3,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,  # the front has drained by then
        )
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=QUIET, controller_options=CONTROLLER)
        try:
            target = serve.RunTarget(replicas.bind(engine_config, config), name, None, QUIET)
            yield serve.run_many([target], wait_for_applications_running=False)[0]
        finally:
            if not private:
                _remove(name)


def _router(engine_config: EngineConfig) -> RequestRouterConfig:
    options = {
        "imbalanced_threshold": min(IMBALANCE, engine_config.max_num_seqs),
        "do_eviction": True,
        "eviction_threshold_chars": REMEMBERED_CHARACTERS,
        "eviction_target_chars": REMEMBERED_CHARACTERS * 9 // 10,
    }
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level  # importing the router turns the whole process's log into JSON
    router = RequestRouterConfig(request_router_class=ROUTER, request_router_kwargs=options)  # type: ignore[arg-type]
    root.handlers = handlers
    root.setLevel(level)
    return router


def _remove(name: str) -> None:
    """Removes the application, and Ray Serve too unless others use it."""
    status = serve.status()
    if not status.proxies and status.applications.keys() <= {name}:
        return serve.shutdown()
    serve.delete(name)
    with suppress(ValueError):  # the router's memory of prompts, if it was made, outlives the application
        ray.kill(ray.get_actor(ROUTER_ACTOR, f"serve::{name}::{Replica.__name__}"))
