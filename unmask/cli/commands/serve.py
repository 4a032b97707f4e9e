"""`unmask serve`: an OpenAI-compatible HTTP server."""

import logging
import os
import sys
from typing import Annotated

import typer

from unmask import EngineConfig, ParameterError
from unmask.cli.flags import with_flags
from unmask.distributed.placement import Placement
from unmask.errors import require_extra
from unmask.server.config import ServerConfig

ApiKeyFlag = Annotated[
    str | None,
    typer.Option(envvar="UNMASK_API_KEY", help="The bearer token that requests must send; probes need none."),
]


@with_flags(server=ServerConfig, placement=Placement, config=EngineConfig)
def serve(server: ServerConfig, placement: Placement, config: EngineConfig, api_key: ApiKeyFlag = None) -> int:
    """Serve a model over OpenAI's API.

    As with vLLM, the model may come first, without --model; -tp is --tensor-parallel-size; and --config FILE.yaml
    reads flags from a file.
    """
    if api_key is not None and not api_key.strip():
        raise ParameterError("api_key", "the API key is blank; give one, or leave it out to serve without")
    if api_key is None and os.environ.get("VLLM_API_KEY"):
        print("unmask: VLLM_API_KEY is not read, so requests need no key; set UNMASK_API_KEY", file=sys.stderr)
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client", "zstandard")
    logging.getLogger("unmask.server").setLevel(logging.INFO)
    api_key = api_key and api_key.strip()
    if placement.count:
        require_extra("ray", "ray")
        from unmask.distributed.serve.front import Front

        return Front(config, server, api_key, placement).run_until_stopped()
    from unmask.server.run import Server

    return Server(config, server, api_key).run_until_stopped()
