"""Starts a private Ray on this machine, or joins a cluster."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from unmask.errors import ParameterError, require_extra

LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
JOIN_SECONDS = 10

_lock = threading.RLock()
_blocks: set[object] = set()  # those of `connect` that are open
_connection = ExitStack()  # empty if Ray is the caller's own


@contextmanager
def connect(address: str | None = None, min_cpus: int = 1) -> Iterator[None]:
    """Ray is usable inside the block. A process that is already connected stays as it is.

    Without an address, Ray starts here with at least `min_cpus` logical CPUs, and ends with the last open block or the
    process. It listens on 127.0.0.1 only, and contacts no other host.
    """
    require_extra("ray", "ray")
    import ray

    if address is not None:
        address = _cluster_address(address)
    block = object()
    try:
        with _lock:
            _blocks.add(block)
            if not ray.is_initialized():
                _open(address, min_cpus)
        yield
    finally:
        with _lock:
            _blocks.discard(block)
            if not _blocks:
                _connection.close()


def _cluster_address(given: str) -> str:
    """Ray takes some addresses as a request to start itself, open to the network and with its statistics server."""
    address = (os.environ.get("RAY_ADDRESS") or given) if given == "auto" else given
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", address):
        source = "--ray-address" if address == given else "RAY_ADDRESS"
        message = f"{source} must be HOST:PORT, ray://HOST:PORT or auto; got {address!r}"
        raise ParameterError("ray_address", f"{message}. Without --ray-address, Ray starts here")
    return address


def _open(address: str | None, min_cpus: int) -> None:
    import ray

    if address is None or address.rpartition(":")[0] in LOOPBACK:
        # Ray swaps 127.0.0.1 for the outside address, unless it is in the one-machine mode that it uses on laptops.
        _set_variable("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        _connection.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    _set_variable("RAY_USAGE_STATS_ENABLED", "0")
    closed = threading.Event()
    _connection.callback(closed.set)
    _connection.callback(ray.shutdown)
    begin = partial(_start, min_cpus) if address is None else partial(_join, address)
    if threading.current_thread() is not threading.main_thread():
        return _on_lasting_thread(begin, closed)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    begin()
    if on_sigterm is not None:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place


def _set_variable(name: str, value: str) -> None:
    """Until the connection ends. The program's own changes to the environment outlast it."""
    if name in os.environ:
        _connection.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        _connection.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _on_lasting_thread(begin: Callable[[], None], closed: threading.Event) -> None:
    """Linux kills Ray's processes when the thread that started them ends."""
    begun: Future[None] = Future()

    def run() -> None:
        try:
            begin()
        except BaseException as error:  # noqa: BLE001 - raised again in the caller
            return begun.set_exception(error)
        begun.set_result(None)
        closed.wait()

    threading.Thread(target=run, name="unmask-ray", daemon=True).start()
    begun.result()


def _start(min_cpus: int) -> None:
    import ray
    from ray._private.utils import get_num_cpus

    # With the dashboard off, Ray's API server runs only the usage module, and that asks three clouds' metadata services
    # where it is even when statistics are off. No option leaves the server out.
    with patch("ray._private.services.start_api_server", return_value=("", None)):
        ray.init(
            "local",
            num_cpus=max(int(get_num_cpus(override_docker_cpu_warning=True)), min_cpus),
            resources={"TPU": 0},  # detecting them also asks a metadata service
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    import ray

    try:
        if address != "auto":  # Ray would try a wrong address for many minutes
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), JOIN_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise ParameterError("ray_address", f"cannot join the Ray cluster at {address!r}: {error}") from None
