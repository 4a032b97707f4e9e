"""`unmask serve`: an OpenAI-compatible HTTP server."""

import logging
from typing import Annotated

import typer

from unmask import EngineConfig, ParameterError
from unmask.cli.flags import with_flags
from unmask.errors import require_extra
from unmask.server.config import ServerConfig

ApiKeyFlag = Annotated[
    str | None,
    typer.Option(envvar="UNMASK_API_KEY", help="The bearer token that requests must send; probes need none."),
]


@with_flags(server=ServerConfig, config=EngineConfig)
def serve(
    server: ServerConfig,
    config: EngineConfig,
    api_key: ApiKeyFlag = None,
    replicas: Annotated[int | None, typer.Option(min=1, max=4096, help="Run this many engines on Ray Serve.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="Join this cluster; by default Ray starts here.")] = None,
    cpus_per_replica: Annotated[
        int | None, typer.Option(min=1, help="By default an equal share, or one for each GPU.")
    ] = None,
) -> int:
    """Serve a model over OpenAI's API."""
    if api_key is not None and not api_key.strip():
        raise ParameterError("api_key", "the API key is blank; give one, or leave it out to serve without")
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client", "zstandard")
    logging.getLogger("unmask.server").setLevel(logging.INFO)
    api_key = api_key and api_key.strip()
    from unmask.placement import Placement

    if placement := Placement.of_flags(replicas, ray_address, cpus_per_replica):
        require_extra("ray", "ray")
        from unmask.server.replicas.front import Front

        return Front(config, server, api_key, placement).run_until_stopped()
    from unmask.server.run import Server

    return Server(config, server, api_key).run_until_stopped()
