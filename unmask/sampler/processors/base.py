"""What a logits processor is: the stage between the vocabulary head and the commit rule."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.kernels.interface import Kernels
from unmask.sampler.batch import SampleBatch, SampleRequest

logger = logging.getLogger(__name__)

# Changes in place the float32 logits [rows, vocabulary] of a slice of the step's proposals.
ChunkProcessor = Callable[[Tensor, slice], None]


@dataclass(frozen=True, slots=True)
class ProcessorContext:
    """What the engine gives each processor."""

    kernels: Kernels
    vocab_size: int
    mask_id: int  # -1 if the model has none
    max_requests: int  # every `SampleRequest.slot` is below it
    stage: Callable[[NDArray[Any]], Tensor]  # in `plan`, adds an array to the step's one upload
    top_k: Tensor  # float32, for each row of the current chunk. 0 is off; a processor may lower any other value


class RequestRows(NamedTuple):
    """A request that uses a processor, and its proposals [start, end) in the step."""

    request: SampleRequest
    state: Any
    start: int
    end: int


class LogitsProcessor:
    """Override `start` and `process`. An engine makes one instance, which serves all its requests."""

    needs_capped_logits = False  # its users' logits get the model's soft cap before all processors, not after them

    def __init__(self, context: ProcessorContext) -> None:
        self.context = context

    def validate_params(self, params: SamplingParams) -> None:
        """Raise `ValueError` to refuse a request on arrival. It runs on any thread."""

    def start(self, request: SampleRequest) -> Any:
        """The answer's own state, which lasts through preemption, or None if the answer does not use the processor."""
        raise NotImplementedError

    def process(self, state: Any, logits: Tensor, positions: NDArray[np.int64]) -> None:
        """Changes in place one answer's logits at these positions. A long block may come in several calls."""
        raise NotImplementedError

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        """Runs once a step. Override it, in place of `process`, to handle all of its users in one launch."""

        def process_each(logits: Tensor, chunk: slice) -> None:
            for request, state, start, end in users:
                first, last = max(start, chunk.start), min(end, chunk.stop)
                if first < last and request.id not in faults:
                    try:
                        own = logits[first - chunk.start : last - chunk.start]
                        self.process(state, own, batch.positions[first:last])
                    except Exception as error:  # noqa: BLE001 - users' code must not take other requests down
                        self.fail([request], error, faults)

        return process_each

    def warm_up(self, logits: Tensor) -> None:
        """On a GPU, compiles its kernels and takes its memory before the KV pool is sized."""

    def fail(self, requests: list[SampleRequest], error: Exception, faults: dict[str, str]) -> None:
        """Ends these requests, with the error as their reason."""
        ids, reason = [request.id for request in requests], f"the logits processor {type(self).__name__} raised"
        logger.error("On %s, %s", ", ".join(ids), reason, exc_info=error)
        faults.update(dict.fromkeys(ids, f"{reason} {error!r}"))
