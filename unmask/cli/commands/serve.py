"""`unmask serve`: an OpenAI-compatible HTTP server."""

import logging
from typing import Annotated

import typer

from unmask import EngineConfig
from unmask.cli.flags import with_flags
from unmask.errors import ParameterError, require_extra
from unmask.replicas.placement import Placement
from unmask.server.config import ServerConfig, choose_api_key

ApiKeyFlag = Annotated[
    str | None,
    typer.Option(help="The bearer token that requests must send; by default UNMASK_API_KEY, or else VLLM_API_KEY."),
]
NoApiKeyFlag = Annotated[bool, typer.Option("--no-api-key", help="Serve without a key, even beyond loopback.")]


@with_flags(server=ServerConfig, placement=Placement, config=EngineConfig)
def serve(
    server: ServerConfig,
    placement: Placement,
    config: EngineConfig,
    api_key: ApiKeyFlag = None,
    no_api_key: NoApiKeyFlag = False,
) -> int:
    """Serve a model over OpenAI's API.

    As with vLLM, the model may come first, without --model; -tp is --tensor-parallel-size; and --config FILE.yaml
    reads flags from a file.
    """
    api_key = choose_api_key(api_key, no_api_key, server.host)
    require_extra("serve", "starlette", "uvicorn", "prometheus_client", "zstandard")
    for name in ("unmask.server", "unmask.engine.weights"):
        logging.getLogger(name).setLevel(logging.INFO)
    if placement.count and server.enable_admin_routes:
        reason = "Ray restarts a replica on the first weights, so they would come to differ; run one server for each"
        raise ParameterError("enable_admin_routes", f"--enable-admin-routes cannot go with --replicas: {reason}")
    if placement.count:
        require_extra("ray", "ray")
        from unmask.replicas.serve.front import Front

        return Front(config, server, api_key, placement).run_until_stopped()
    from unmask.server.run import Server

    return Server(config, server, api_key).run_until_stopped()
