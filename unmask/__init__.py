"""A serving engine for diffusion language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unmask.engine.config import EngineConfig
from unmask.engine.outputs import CompletionOutput, RequestOutput
from unmask.errors import ContextLengthError, GenerationError, ModelError, ParameterError
from unmask.sampler.params import SamplingParams

if TYPE_CHECKING:
    from unmask.engine.async_llm import AsyncLLM, EngineDeadError
    from unmask.engine.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineConfig",
    "EngineDeadError",
    "GenerationError",
    "ModelError",
    "ParameterError",
    "RequestOutput",
    "SamplingParams",
]

# These import torch, which takes seconds that `unmask --help` should not.
_LAZY = {
    "LLM": "unmask.engine.llm",
    "AsyncLLM": "unmask.engine.async_llm",
    "EngineDeadError": "unmask.engine.async_llm",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'unmask' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
