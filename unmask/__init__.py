"""A serving engine for diffusion language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unmask.config.engine import EngineConfig
    from unmask.config.sampling import SamplingParams
    from unmask.config.structured import StructuredOutputsParams
    from unmask.engine.output.records import CompletionOutput, RequestOutput, Trajectory
    from unmask.entrypoints.arguments import TextPrompt, TokensPrompt
    from unmask.entrypoints.async_llm import AsyncLLM
    from unmask.entrypoints.llm import LLM
    from unmask.errors import (
        ContextLengthError,
        EngineDeadError,
        EngineSleepingError,
        GenerationError,
        ModelError,
        ParameterError,
    )

    EngineArgs = EngineConfig

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineArgs",
    "EngineConfig",
    "EngineDeadError",
    "EngineSleepingError",
    "GenerationError",
    "ModelError",
    "ParameterError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Trajectory",
]

__version__ = "0.1.0"

# Imported on first use, so that a command handles Ctrl-C from its start, and `unmask --help` does without torch.
_MODULES = {
    "config.engine": ["EngineConfig"],
    "engine.output.records": ["CompletionOutput", "RequestOutput", "Trajectory"],
    "entrypoints.arguments": ["TextPrompt", "TokensPrompt"],
    "entrypoints.async_llm": ["AsyncLLM"],
    "entrypoints.llm": ["LLM"],
    "errors": [
        "ContextLengthError",
        "EngineDeadError",
        "EngineSleepingError",
        "GenerationError",
        "ModelError",
        "ParameterError",
    ],
    "config.structured": ["StructuredOutputsParams"],
    "config.sampling": ["SamplingParams"],
}


def __getattr__(name: str) -> Any:
    own = "EngineConfig" if name == "EngineArgs" else name  # vLLM's name for it
    for module, names in _MODULES.items():
        if own in names:
            return getattr(import_module(f"unmask.{module}"), own)
    raise AttributeError(f"module 'unmask' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
