"""The running requests' sampling settings and logits processors, kept by slot and updated only when they change."""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import ChunkProcessor, LogitsProcessor, RequestRows
from unmask.sampler.random import Stream

MIN_TEMPERATURE = 1e-6  # below this a draw is the argmax anyway, and logits / temperature could overflow
ALL_TOKENS = 2**31  # a top-k that is on, for min-p to lower


class Setting(IntEnum):
    """What the head is told of each proposal, in float32."""

    ROW = 0  # of the hidden states, as the bits of an int32
    TEMPERATURE = 1
    UNIFORM = 2  # negative for the likeliest token
    TOP_K = 3
    TOP_P = 4
    LOGPROBS = 5  # -1 for none


PLAIN = np.array([0, 1, -1, 0, 1, -1], np.float32)  # the likeliest token, with the plain softmax's confidence


def plain_settings(rows: NDArray[np.int64]) -> NDArray[np.float32]:
    """[len(Setting), len(rows)]."""
    settings = PLAIN[:, None].repeat(len(rows), axis=1)
    settings.view(np.int32)[Setting.ROW] = rows
    return settings


class SamplingState:
    def __init__(self, max_requests: int, vocab_size: int, processors: Sequence[LogitsProcessor]) -> None:
        self.processors = processors
        self._vocab_size = vocab_size
        self._settings = PLAIN[:, None].repeat(max_requests, axis=1)
        self._params: list[SamplingParams | None] = [None] * max_requests

    def settings(self, batch: SampleBatch, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Like `plain_settings`, with those of the batch's requests."""
        slots = [block.request.slot for block in batch.blocks]
        for slot, params in zip(slots, batch.params, strict=True):
            if self._params[slot] is not params:
                self._params[slot], top = params, params.logprobs
                self._settings[Setting.TOP_K :, slot] = (
                    max(params.top_k or 0, 0) or (ALL_TOKENS if params.min_p else 0),
                    params.top_p,
                    -1 if top is None else min(top, self._vocab_size),
                )
        per_block = self._settings[:, slots]
        temperature = np.array([block.temperature for block in batch.blocks])
        per_block[Setting.TEMPERATURE] = np.maximum(temperature, MIN_TEMPERATURE)
        per_block[: Setting.LOGPROBS, temperature == 0] = PLAIN[: Setting.LOGPROBS, None]
        settings = plain_settings(rows)
        settings[Setting.TEMPERATURE :] = per_block[Setting.TEMPERATURE :].repeat(batch.counts, axis=1)
        if temperature.any():
            drawn = batch.per_block(lambda block: block.temperature > 0 and not block.greedy)
            if not batch.masked.all():
                drawn &= batch.masked | ~batch.per_block(lambda block: block.greedy_edits)
            settings[Setting.UNIFORM] = np.where(drawn, batch.uniform(Stream.TOKEN), -1)
        return settings

    def plan_processors(self, batch: SampleBatch, faults: dict[str, str]) -> list[ChunkProcessor]:
        """One for each processor that any request of the step uses, in the processors' order."""
        users: dict[LogitsProcessor, list[RequestRows]] = defaultdict(list)
        starts = batch.starts.tolist()
        for block, start, end in zip(batch.blocks, starts, starts[1:], strict=False):
            request = block.request
            if request.processors_saw is not request.params:
                self._start(request, faults)
            for processor, state in request.processor_states.items():
                own = users[processor]
                if own and own[-1].request is request:  # it has several open blocks
                    own[-1] = own[-1]._replace(end=end)
                else:
                    own.append(RequestRows(request, state, start, end))
        return [_guarded(each, batch, users[each], faults) for each in self.processors if each in users]

    def _start(self, request: SampleRequest, faults: dict[str, str]) -> None:
        """A reasoning decoder changes the settings when its answer begins, so those that declined are asked again."""
        request.processors_saw = request.params
        for processor in self.processors:
            try:
                if processor not in request.processor_states and (state := processor.start(request)) is not None:
                    request.processor_states[processor] = state
            except Exception as error:  # noqa: BLE001 - users' code must not take other requests down
                processor.fail([request], error, faults)


def _guarded(
    processor: LogitsProcessor, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]
) -> ChunkProcessor:
    """An error in work that a processor does for all its users at once ends those, and no others."""

    def process(logits: Tensor, chunk: slice) -> None:
        try:
            if users[0].start < chunk.stop and users[-1].end > chunk.start:
                planned(logits, chunk)
        except Exception as error:  # noqa: BLE001
            processor.fail([user.request for user in users], error, faults)

    try:
        planned = processor.plan(batch, users, faults)
    except Exception as error:  # noqa: BLE001
        processor.fail([user.request for user in users], error, faults)
        return lambda logits, chunk: None
    return process
