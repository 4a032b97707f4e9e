"""Starts a private Ray on this machine, or joins a cluster."""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from unmask.errors import ParameterError, require_extra
from unmask.replicas import internals

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
JOIN_SECONDS = 10


@contextmanager
def connect(address: str | None = None, min_cpus: int = 1) -> Iterator[None]:
    """Connects to Ray for the block, unless the process is connected already. Call it on the main thread.

    Without an address, Ray starts here with at least `min_cpus` logical CPUs, and ends with the block or the process.
    It listens on 127.0.0.1 only, and contacts no other host.
    """
    require_extra("ray", "ray")
    import ray

    if address is not None:
        address = _cluster_address(address)
    with ExitStack() as undo:
        if not ray.is_initialized():
            _set_variable(undo, "RAY_USAGE_STATS_ENABLED", "0")
            if address is None or address.rpartition(":")[0] in LOOPBACK:
                _set_variable(undo, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # for the processes that Ray starts
                internals.stay_on_loopback(undo)
            undo.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if address is None:
                internals.skip_api_server(undo)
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
    import ray

    try:
        if address != "auto":  # Ray would try a wrong address for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ParameterError("ray_address", f"cannot join the Ray cluster at {address!r}: {error}") from None
