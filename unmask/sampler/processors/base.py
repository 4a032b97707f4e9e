"""What a logits processor is, and the parts that the built-in ones share."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.kernels.interface import Kernels
from unmask.sampler.batch import SampleBatch, SampleRequest

logger = logging.getLogger(__name__)

RESERVED_SLOTS = 1024  # on a GPU, a `TableProcessor` takes rows for this many requests before the KV pool is sized
USERS_ORDER = 100  # where the processors that users pass to an engine run among the built-in ones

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
    top_k: Tensor  # float32, for each row of the current chunk, for a `Filter` to lower. 0 where a row is greedy


class RequestRows(NamedTuple):
    """A request that uses a processor, and its proposals [start, end) in the step."""

    request: SampleRequest
    state: Any
    start: int
    end: int


class LogitsProcessor:
    """Override `start` and `process`. An engine makes one instance, which serves all its requests."""

    order = USERS_ORDER  # built-in processors run from the lowest to the highest
    needs_capped_logits = False  # apply the model's soft cap before the processors, not after, if a request uses this

    def __init__(self, context: ProcessorContext) -> None:
        self.context = context

    def validate_params(self, params: SamplingParams) -> None:
        """Raise `ValueError` to refuse a request on arrival. It runs on any thread."""

    def start(self, request: SampleRequest) -> Any:
        """Returns the state to keep for this answer, or None to skip the answer. The state lasts through preemption."""
        raise NotImplementedError

    def process(self, state: Any, logits: Tensor, positions: NDArray[np.int64]) -> None:
        """Changes in place one answer's logits at these positions. A long block may come in several calls."""
        raise NotImplementedError

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        """Runs once a step. Override it, in place of `process`, to handle all requests in one launch."""

        def process_each(logits: Tensor, chunk: slice) -> None:
            for request, state, start, end in users:
                first, last = max(start, chunk.start), min(end, chunk.stop)
                if first < last and request.id not in faults:
                    try:
                        rows = slice(first - chunk.start, last - chunk.start)
                        self._process_rows(state, logits[rows], rows, batch.positions[first:last])
                    except Exception as error:  # noqa: BLE001 - users' code must not take other requests down
                        self.fail([request], error, faults)

        return process_each

    def _process_rows(self, state: Any, logits: Tensor, rows: slice, positions: NDArray[np.int64]) -> None:
        """Handles one answer's logits, which are these rows of the chunk."""
        self.process(state, logits, positions)

    def warm_up(self, logits: Tensor) -> None:
        """Compiles its kernels and takes its memory. On a GPU, this runs before the KV pool is sized."""

    def fail(self, requests: list[SampleRequest], error: Exception, faults: dict[str, str]) -> None:
        """Ends these requests, with the error as their reason."""
        ids, reason = [request.id for request in requests], f"the logits processor {type(self).__name__} raised"
        logger.error("On %s, %s", ", ".join(ids), reason, exc_info=error)
        faults.update(dict.fromkeys(ids, f"{reason} {error!r}"))


class Filter(LogitsProcessor):
    """A processor that limits a draw to the likeliest tokens, as top-k does. Override `start` and `count_kept`.

    It lowers each row's top-k and leaves the logits alone. Setting the others to -inf would raise the raw confidence,
    and so change what a commit rule keeps, even at temperature 0.
    """

    order = 200  # last, since it filters what all the others leave
    needs_capped_logits = True

    def count_kept(self, state: Any, logits: Tensor) -> Tensor:
        """For each row of one answer's logits, how many of its likeliest tokens may be drawn."""
        raise NotImplementedError

    def _process_rows(self, state: Any, logits: Tensor, rows: slice, positions: NDArray[np.int64]) -> None:
        top_k = self.context.top_k[rows]
        torch.minimum(top_k, self.count_kept(state, logits).clamp(min=1), out=top_k)


class Bans(LogitsProcessor):
    """A processor that bans a few tokens at each position. The host finds them, and one launch sets them to -inf."""

    def bans(self, batch: SampleBatch, user: RequestRows) -> Iterator[tuple[int, int]]:
        """Yields (proposal, token) for each token that one of the request's proposals must not be."""
        raise NotImplementedError

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        width = self.context.vocab_size
        found = (proposal * width + token for user in users for proposal, token in self.bans(batch, user))
        places = np.sort(np.fromiter(found, np.int64))
        sent = self.context.stage(places)

        def ban(logits: Tensor, chunk: slice) -> None:
            first, last = places.searchsorted([chunk.start * width, chunk.stop * width])
            if first < last:
                logits.view(-1).index_fill_(0, sent[first:last] - chunk.start * width, -torch.inf)

        return ban


class TableProcessor(LogitsProcessor):
    """A processor that keeps a row as wide as the vocabulary for each slot, on the device."""

    dtype: torch.dtype

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self.table = torch.zeros(0, context.vocab_size, dtype=self.dtype, device=context.kernels.device)
        self.owners: dict[int, object] = {}  # by slot: whose values its row holds

    def reserve(self, slots: int) -> None:
        """Grows the table to at least so many rows."""
        table, most = self.table, self.context.max_requests
        if min(slots, most) > len(table):
            more = min(max(slots, 2 * len(table)), most) - len(table)
            self.table = torch.cat([table, table.new_zeros(more, table.shape[1])])

    def warm_up(self, logits: Tensor) -> None:
        self.reserve(RESERVED_SLOTS)


class ChunkRows(NamedTuple):
    part: slice  # of the users' proposals
    rows: Tensor  # their rows in the chunk


class UserRows:
    """The rows of the requests that use a processor, on the device, so that it touches no other request's logits."""

    def __init__(self, context: ProcessorContext, users: list[RequestRows]) -> None:
        starts, ends = np.array([(user.start, user.end) for user in users]).T
        counts = ends - starts
        self.proposals = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
        self._sent = context.stage(self.proposals)
        self.slots = context.stage(np.array([user.request.slot for user in users]).repeat(counts))

    def within(self, chunk: slice) -> ChunkRows | None:
        first, last = self.proposals.searchsorted([chunk.start, chunk.stop]).tolist()
        return ChunkRows(slice(first, last), self._sent[first:last] - chunk.start) if first < last else None
