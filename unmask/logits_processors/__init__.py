"""The built-in logits processors, and all that is needed to write another."""

from unmask.logits_processors.base import ChunkProcessor, LogitsProcessor, ProcessorContext, RequestRows
from unmask.logits_processors.penalties import RepetitionPenalty

__all__ = ["ChunkProcessor", "LogitsProcessor", "ProcessorContext", "RepetitionPenalty", "RequestRows"]
