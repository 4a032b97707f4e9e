"""Starts a private Ray on this machine, or joins a cluster, and shares it out among the replicas."""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from unmask.config.engine import EngineConfig
from unmask.errors import MissingExtraError, ModelError, ParameterError
from unmask.replicas import internals
from unmask.replicas.placement import Placement

logger = logging.getLogger(__name__)

REFUSALS = (ParameterError, ModelError, MissingExtraError, OSError)  # a replica's errors that need no traceback
LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
JOIN_SECONDS = 10


@contextmanager
def place(config: EngineConfig, placement: Placement) -> Iterator[tuple[int, int]]:
    """Connects to Ray for the block, and yields how many CPUs and GPUs each replica gets."""
    if config.device.startswith("cuda:"):
        raise ParameterError("device", "Ray gives each replica its GPU; choose among them with CUDA_VISIBLE_DEVICES")
    with connect(placement.ray_address, placement.count * (placement.cpus_per_replica or 1)):
        total, count = ray.cluster_resources(), placement.count
        gpus = config.tensor_parallel_size * (config.device == "cuda" or (config.device == "auto" and "GPU" in total))
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        # The most CPUs that each replica can have if all are to fit. A replica cannot span machines.
        fitting = (each for each in range(max(nodes), 0, -1) if sum(node // each for node in nodes) >= count)
        cpus = placement.cpus_per_replica or gpus or next(fitting, 1)
        for kind, each in (("GPU", gpus), ("CPU", cpus)):
            if (needed := each * count) > (there := total.get(kind, 0)):
                shortage = f"--replicas {count} needs {needed} {kind}s, and Ray has {there:g}"
                if placement.ray_address is None:
                    raise ParameterError("replicas", shortage)
                logger.warning("%s; waiting for the cluster to grow", shortage)
        yield cpus, gpus


@contextmanager
def connect(address: str | None = None, min_cpus: int = 1) -> Iterator[None]:
    """Connects to Ray for the block, unless the process is connected already. Call it on the main thread.

    Without an address, Ray starts here with at least `min_cpus` logical CPUs, and ends with the block or the process.
    It listens on 127.0.0.1 only, and contacts no other host.
    """
    if address is not None:
        address = _cluster_address(address)
    with ExitStack() as undo:
        if not ray.is_initialized():
            _set_variable(undo, "RAY_USAGE_STATS_ENABLED", "0")
            # Or Ray prints an error for each call that is open when a replica dies, or when Ctrl-C ends the job.
            _set_variable(undo, "RAY_enable_output_error_log_if_still_retry", "0")
            if address is None or address.rpartition(":")[0] in LOOPBACK:
                _set_variable(undo, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # for the processes that Ray starts
                undo.enter_context(internals.loopback_only())
            undo.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if address is None:
                undo.enter_context(internals.no_api_server())
                ray.init(
                    "local",
                    num_cpus=max(internals.cpu_count(), min_cpus),
                    resources={"TPU": 0},  # Ray would ask a cloud's metadata service for their type
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                )
            else:
                _join(address)
            if on_sigterm is not None:
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place
        yield


def _cluster_address(given: str) -> str:
    """Checks an address. Given some others, Ray would start itself, open to the network and sending statistics."""
    address = (os.environ.get("RAY_ADDRESS") or given) if given == "auto" else given
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", address):
        source = "--ray-address" if address == given else "RAY_ADDRESS"
        message = f"{source} must be HOST:PORT, ray://HOST:PORT or auto; got {address!r}"
        raise ParameterError("ray_address", f"{message}. Without --ray-address, Ray starts here")
    return address


def _set_variable(undo: ExitStack, name: str, value: str) -> None:
    if name in os.environ:
        undo.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        undo.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray would try a wrong address for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ParameterError("ray_address", f"cannot join the Ray cluster at {address!r}: {error}") from None
