"""Gathers what the head needs from a step's requests: their sampling settings, and their logits processors."""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import ChunkProcessor, Filter, LogitsProcessor, RequestRows
from unmask.sampler.random import Stream

MIN_TEMPERATURE = 1e-6  # below this a draw is the argmax anyway, and logits / temperature could overflow
ALL_TOKENS = 2**31  # a top-k that is on, for a `Filter` to lower

Processors = Sequence[LogitsProcessor]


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
    """The settings that take the likeliest token at each of these rows: [len(Setting), len(rows)]."""
    settings = np.empty((len(Setting), len(rows)), np.float32)
    settings[:] = PLAIN[:, None]
    settings.view(np.int32)[Setting.ROW] = rows
    return settings


def is_filtered(settings: NDArray[np.float32]) -> NDArray[np.bool_]:
    """For each proposal, whether top-k or top-p is on."""
    return (settings[Setting.TOP_K] > 0) | (settings[Setting.TOP_P] < 1)


def sampling_settings(batch: SampleBatch, rows: NDArray[np.int64], vocab_size: int) -> NDArray[np.float32]:
    """Like `plain_settings`, with those of the batch's requests. A block at temperature 0 ignores the filters."""
    settings, blocks, params, spread = plain_settings(rows), batch.blocks, batch.params, batch.spread
    tops = [-1 if own.logprobs is None else min(own.logprobs, vocab_size) for own in params]
    settings[Setting.LOGPROBS] = spread(tops, np.float32)
    temperature = spread([block.temperature for block in blocks], np.float64)
    if not (warm := temperature > 0).any():
        return settings
    top_k = [_top_k(block.request) for block in blocks]
    greedy = spread([block.greedy for block in blocks], np.bool_)
    if not batch.masked.all():
        greedy |= ~batch.masked & spread([block.greedy_edits for block in blocks], np.bool_)
    settings[Setting.TEMPERATURE] = np.maximum(temperature, MIN_TEMPERATURE)
    settings[Setting.UNIFORM] = batch.uniform(Stream.TOKEN)
    settings[Setting.UNIFORM, greedy] = -1
    settings[Setting.TOP_K] = spread(top_k, np.float32)
    settings[Setting.TOP_P] = spread([own.top_p for own in params], np.float32)
    if not warm.all():
        sampling = slice(Setting.TEMPERATURE, Setting.LOGPROBS)
        np.copyto(settings[sampling], PLAIN[sampling, None], where=~warm)
    return settings


def plan_processors(processors: Processors, batch: SampleBatch, faults: dict[str, str]) -> list[ChunkProcessor]:
    """One for each processor that any request of the step uses, in the processors' order."""
    users: dict[LogitsProcessor, list[RequestRows]] = defaultdict(list)
    starts = batch.starts.tolist()
    for number, block in enumerate(batch.blocks):
        request = block.request
        if request.has_new_params:
            _start(processors, request, faults)
        if not request.processor_states:
            continue
        start, end = starts[number], starts[number + 1]
        for processor, state in request.processor_states.items():
            own = users[processor]
            if own and own[-1].request is request:  # it has several open blocks
                own[-1] = own[-1]._replace(end=end)
            else:
                own.append(RequestRows(request, state, start, end))
    return [_guarded(each, batch, users[each], faults) for each in processors if each in users]


def _start(processors: Processors, request: SampleRequest, faults: dict[str, str]) -> None:
    """Asks each processor whether the request uses it. One that declines is asked again if the settings change."""
    request.has_new_params = False
    for processor in processors:
        try:
            if processor not in request.processor_states and (state := processor.start(request)) is not None:
                request.processor_states[processor] = state
        except Exception as error:  # noqa: BLE001 - users' code must not take other requests down
            processor.fail([request], error, faults)


def _top_k(request: SampleRequest) -> int:
    if (top_k := request.params.top_k) and top_k > 0:
        return top_k
    states = request.processor_states
    return ALL_TOKENS if states and any(isinstance(processor, Filter) for processor in states) else 0


def _guarded(
    processor: LogitsProcessor, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]
) -> ChunkProcessor:
    """Plans a processor's work, so that an error in it ends the requests that use it, and no others."""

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
