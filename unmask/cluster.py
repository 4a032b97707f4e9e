"""Starts a private Ray on this machine, or joins a cluster."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

from unmask.errors import ParameterError, require_extra

LOOPBACK = ("127.0.0.1", "localhost", "::1")


@contextmanager
def connect(address: str | None = None, min_cpus: int = 1) -> Iterator[None]:
    """Ray is usable inside the block. A process that is already connected stays as it is.

    Without an address, Ray starts here with at least `min_cpus` logical CPUs, and ends with the block or the process.
    It listens on 127.0.0.1 only, and contacts no other host.
    """
    require_extra("ray", "ray")
    import ray

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        if address is None or urlsplit(f"//{address}").hostname in LOOPBACK:
            # Ray swaps 127.0.0.1 for the outside address, unless it is in the one-machine mode that it uses on laptops.
            stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        if address is None:
            _start(min_cpus)
        else:
            _join(address)
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place
        yield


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
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ParameterError("ray_address", f"cannot join the Ray cluster at {address!r}: {error}") from None
