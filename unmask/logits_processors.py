"""The built-in logits processors, and all that is needed to write another."""

from unmask.sampler.processors.base import ChunkProcessor, Filter, LogitsProcessor, ProcessorContext, RequestRows
from unmask.sampler.processors.penalties import RepetitionPenalty

__all__ = ["ChunkProcessor", "Filter", "LogitsProcessor", "ProcessorContext", "RepetitionPenalty", "RequestRows"]
