"""Every use of Ray's internals. Each stands in for a setting that Ray lacks.

Ray's safety here rests on these patches, so each first checks that Ray still reads the name that it replaces.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from unmask.errors import MissingExtraError

# The router's public name is in `ray.serve.llm`, which also imports Ray's own LLM server.
ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
ROUTER_ACTOR = "LlmPrefixTreeActor"  # the router's memory of prompts

# For each patch: the module, the name in it, and the function that reads the name.
_CLUSTER_MODE = "ray._private.ray_constants", "ENABLE_RAY_CLUSTER", "ray._private.services:get_node_ip_address"
_API_SERVER = "ray._private.services", "start_api_server", "ray._private.node:Node.start_api_server"
_REPLICA_PORT = (
    "ray.serve._private.replica",
    "add_port_to_grpc_server",
    "ray.serve._private.replica:Replica._on_initialized",
)


def stay_on_loopback(undo: ExitStack) -> None:
    """Turns on Ray's one-machine mode, without which it listens on the outside address in place of 127.0.0.1.

    The mode has an environment variable, but Ray reads that only when it is imported.
    """
    undo.callback(_patch(*_CLUSTER_MODE, False))


def skip_api_server(undo: ExitStack) -> None:
    """Keeps Ray's API server from starting. Even with no dashboard, it queries three clouds' metadata services."""
    undo.callback(_patch(*_API_SERVER, lambda *arguments, **options: ("", None)))


def confine_replica_port() -> None:
    """Binds a Serve replica's port to the address on which the rest of Ray listens.

    Ray would open it on all interfaces after the replica's constructor, and it takes pickles and needs no key.
    """
    import ray

    add_port = _find(*_REPLICA_PORT)
    host = ray.util.get_node_ip_address()
    _patch(*_REPLICA_PORT, lambda server, _: add_port(server, f"[{host}]:0" if ":" in host else f"{host}:0"))


def cpu_count() -> int:
    """The number of CPUs as Ray counts them, which respects a container's quota."""
    return int(resolve_name("ray._private.utils:get_num_cpus")(override_docker_cpu_warning=True))


def _find(module: str, name: str, reader: str) -> Any:
    try:
        if name in resolve_name(reader).__code__.co_names:
            return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        pass
    raise MissingExtraError(
        f"Ray {version('ray')} does not use {module}.{name}, so unmask cannot keep it off the network; "
        "install a version that the 'ray' extra allows"
    )


def _patch(module: str, name: str, reader: str, value: object) -> Callable[[], None]:
    """Sets a name in one of Ray's modules, and returns a function that undoes that."""
    before, put = _find(module, name, reader), partial(setattr, import_module(module), name)
    put(value)
    return partial(put, before)
