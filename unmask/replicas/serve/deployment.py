"""Describes the replicas to Ray Serve, which places, watches, replaces and routes to them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import ApplicationStatus, LoggingConfig

from unmask.config.engine import EngineConfig
from unmask.replicas.internals import ROUTER, ROUTER_ACTOR
from unmask.replicas.placement import Placement, place
from unmask.replicas.serve.replica import Replica
from unmask.server.config import ServerConfig

IMBALANCE = 8  # requests by which the busiest replica may lead the idlest, before load counts for more than prefixes
REMEMBERED_CHARACTERS = 4_000_000  # of each replica's prompts
QUIET = LoggingConfig(log_level="ERROR", enable_access_log=False)
CONTROLLER = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}}  # it warns about its own calls to Ray


class Deployment:
    def __init__(self, name: str, handle: Any) -> None:
        self._name = name
        self.handle = handle

    def has_started(self) -> bool:
        application = serve.status().applications[self._name]
        if application.status == ApplicationStatus.DEPLOY_FAILED:
            cause = application.deployments[Replica.__name__].message.strip().splitlines()[-1]
            raise ChildProcessError(f"the replicas could not start: {cause}")
        return application.status == ApplicationStatus.RUNNING


@contextmanager
def deploy(name: str, engine_config: EngineConfig, config: ServerConfig, placement: Placement) -> Iterator[Deployment]:
    """Starts the replicas, without waiting for them. They have no route, so Ray's HTTP proxies cannot reach them."""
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
            yield Deployment(name, *serve.run_many([target], wait_for_applications_running=False))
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
