"""The commands that listen on a port: `serve` and `playground`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from unmask import EngineConfig
from unmask.config.options import option
from unmask.errors import ParameterError, require_extra
from unmask.replicas.placement import Placement
from unmask.server.config import ServerConfig, choose_api_key

ApiKeyFlag = Annotated[
    str | None,
    typer.Option(help="The bearer token that requests must send; by default UNMASK_API_KEY, or else VLLM_API_KEY."),
]
NoApiKeyFlag = Annotated[bool, typer.Option("--no-api-key", help="Serve without a key, even beyond loopback.")]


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


@dataclass(frozen=True, kw_only=True)
class PlaygroundConfig(EngineConfig):
    model: Sequence[str] = option(("demo-reasoning", "demo"), "A Hub id, a folder, or a built-in model.")  # type: ignore[assignment]
    port: int = option(7860, "The port to listen on, at 127.0.0.1; 0 takes a free one.", low=0, high=65535)


def playground(config: PlaygroundConfig) -> None:
    """Watch models denoise, reason and decide, on a local web page."""
    require_extra("playground", "gradio")
    from unmask.playground import run

    options = dict(vars(config))
    run.serve(options.pop("model"), options.pop("port"), options)
