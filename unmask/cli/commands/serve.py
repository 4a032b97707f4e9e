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
def serve(server: ServerConfig, config: EngineConfig, api_key: ApiKeyFlag = None) -> int:
    """Serve a model over OpenAI's API."""
    if api_key is not None and not api_key.strip():
        raise ParameterError("api_key", "the API key is blank; give one, or leave it out to serve without")
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from unmask.server.run import Server

    logging.getLogger("unmask.server").setLevel(logging.INFO)
    return Server(config, server, api_key and api_key.strip()).run_until_stopped()
