"""A serving engine for diffusion language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unmask.engine.config import EngineConfig
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.errors import ContextLengthError, GenerationError, ModelError, ParameterError
from unmask.grammars.params import StructuredOutputsParams
from unmask.sampler.params import SamplingParams

if TYPE_CHECKING:
    from unmask.entrypoints.arguments import TextPrompt, TokensPrompt
    from unmask.entrypoints.async_llm import AsyncLLM, EngineDeadError
    from unmask.entrypoints.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineArgs",
    "EngineConfig",
    "EngineDeadError",
    "GenerationError",
    "ModelError",
    "ParameterError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

__version__ = "0.1.0"

EngineArgs = EngineConfig  # vLLM's name

# These import torch, which takes seconds that `unmask --help` should not.
_LAZY = {
    "LLM": "unmask.entrypoints.llm",
    "AsyncLLM": "unmask.entrypoints.async_llm",
    "EngineDeadError": "unmask.entrypoints.async_llm",
    "TextPrompt": "unmask.entrypoints.arguments",
    "TokensPrompt": "unmask.entrypoints.arguments",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'unmask' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
