"""Every use of Ray's internals. Each stands in for a setting that Ray lacks.

Ray's safety here rests on these patches, so each first checks that Ray still reads the name that it replaces.
"""

from contextlib import AbstractContextManager, suppress
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import ray

from unmask.errors import MissingExtraError

# The router's public name is in `ray.serve.llm`, which also imports Ray's own LLM server.
ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
ROUTER_ACTOR = "LlmPrefixTreeActor"  # the router's memory of prompts


def loopback_only() -> AbstractContextManager[Any]:
    """Turns on Ray's one-machine mode, without which it listens on the outside address in place of 127.0.0.1.

    The mode has an environment variable, but Ray reads that only when it is imported.
    """
    name = _checked("ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ray._private.services:get_node_ip_address")
    return patch(name, False)


def no_api_server() -> AbstractContextManager[Any]:
    """Keeps Ray's API server from starting. Even with no dashboard, it queries three clouds' metadata services."""
    name = _checked("ray._private.services.start_api_server", "ray._private.node:Node.start_api_server")
    return patch(name, lambda *arguments, **options: ("", None))


def confine_replica_port() -> None:
    """Binds a Serve replica's port to the address on which the rest of Ray listens.

    Ray would open it on all interfaces after the replica's constructor, and it takes pickles and needs no key.
    """
    module = "ray.serve._private.replica"
    name = _checked(f"{module}.add_port_to_grpc_server", f"{module}:Replica._on_initialized")
    add_port, host = resolve_name(name), ray.util.get_node_ip_address()
    patch(name, lambda server, _: add_port(server, f"[{host}]:0" if ":" in host else f"{host}:0")).start()


def cpu_count() -> int:
    """The number of CPUs as Ray counts them, which respects a container's quota."""
    return int(resolve_name("ray._private.utils:get_num_cpus")(override_docker_cpu_warning=True))


def _checked(name: str, reader: str) -> str:
    """Returns a name in one of Ray's modules, if it exists and the function `reader` still reads it."""
    with suppress(ImportError, AttributeError):
        resolve_name(name)
        if name.rpartition(".")[2] in resolve_name(reader).__code__.co_names:
            return name
    raise MissingExtraError(
        f"Ray {ray.__version__} does not use {name}, so unmask cannot keep it off the network; "
        "install a version that the 'ray' extra allows"
    )
