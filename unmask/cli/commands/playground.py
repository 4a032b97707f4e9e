"""`unmask playground`: a web page that shows the denoising."""

from collections.abc import Sequence
from dataclasses import dataclass

from unmask import EngineConfig
from unmask.cli.flags import with_flags
from unmask.config.options import option
from unmask.errors import require_extra


@dataclass(frozen=True, kw_only=True)
class PlaygroundConfig(EngineConfig):
    model: Sequence[str] = option(("demo-reasoning", "demo"), "A Hub id, a folder, or a built-in model.")  # type: ignore[assignment]
    port: int = option(7860, "The port to listen on, at 127.0.0.1; 0 takes a free one.", low=0, high=65535)


@with_flags(config=PlaygroundConfig)
def playground(config: PlaygroundConfig) -> int:
    """Watch models denoise, reason and decide, on a local web page."""
    require_extra("playground", "gradio")
    from unmask.playground.run import serve

    options = dict(vars(config))
    serve(options.pop("model"), options.pop("port"), options)
    return 0
