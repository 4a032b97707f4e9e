"""Plans the head's work on the host: cuts a step's proposals into chunks, and says what each chunk needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.engine.worker.sampling_state import Setting, is_filtered
from unmask.kernels.interface import Stat
from unmask.sampler.batch import OpenBlock, SampleBatch

Stage = Callable[[NDArray[Any]], Tensor]  # adds an array to the step's one upload


class Scoring(NamedTuple):
    """The rows of a chunk whose requests want log-probabilities. Tensors are int64."""

    rows: Tensor
    token_columns: Tensor  # for each of those, the `Stat` that holds the token which its answer keeps
    top: int  # how many of the likeliest tokens to report


class Mixing(NamedTuple):
    """A block that wants expected embeddings. It may begin before the chunk, and end after it."""

    block: OpenBlock
    start: int  # counted from the chunk's first row
    end: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive proposals whose logits, if any are needed, exist at the same time."""

    proposals: slice
    settings: Tensor  # [len(Setting), rows]
    processed: bool = False  # a logits processor changes some of its rows
    caps_first: bool = False  # its processors need logits that have had the model's soft cap
    filtered: bool = False  # top-k or top-p is on in some of its rows
    choices: Tensor | None = None  # int64 [rows, choices]: tokens whose logits go to the host
    scoring: Scoring | None = None
    mixing: Sequence[Mixing] = ()
    mixed: slice | None = None  # its rows from the first of those blocks to the last

    @property
    def rows(self) -> int:
        return self.proposals.stop - self.proposals.start

    @property
    def needs_logits(self) -> bool:
        return self.processed or self.filtered or self.choices is not None or self.scoring is not None


def cut(count: int, size: int, breaks: Sequence[int] = ()) -> list[slice]:
    """Cuts `count` proposals into pieces of at most `size`. A new piece starts at each of the breaks."""
    runs = pairwise([0, *breaks, count])
    return [slice(start, min(start + size, end)) for first, end in runs for start in range(first, end, size)]


def plan_chunks(
    batch: SampleBatch, settings: NDArray[np.float32], has_processors: bool, has_cap: bool, size: int, stage: Stage
) -> list[Chunk]:
    """No chunk has more than `size` rows. This follows the planning of the processors, which finds their users."""
    processed = caps_first = np.zeros(len(batch), np.bool_)
    breaks: list[int] = []
    if has_processors:
        processed = batch.per_block(lambda block: bool(block.request.processor_states))
        if has_cap:  # The kernels take one cap for a chunk, so rows that are capped first get chunks of their own.
            caps_first = batch.per_block(_needs_capped_logits)
            breaks = (np.flatnonzero(caps_first[1:] != caps_first[:-1]) + 1).tolist()
    filtered = is_filtered(settings)
    sent, choices, top = stage(settings), _choices(batch, stage), int(settings[Setting.LOGPROBS].max())
    wanting = [number for number, block in enumerate(batch.blocks) if block.wants_expected_embedding]

    def plan(part: slice) -> Chunk:
        mixing, rows = _mixing(batch, wanting, part), part.stop - part.start
        return Chunk(
            part,
            sent[:, part],
            processed=has_processors and bool(processed[part].any()),
            caps_first=bool(caps_first[part.start]),
            filtered=bool(filtered[part].any()),
            choices=None if choices is None else choices[part],
            scoring=None if top < 0 else _scoring(batch, settings, part, top, stage),
            mixing=mixing,
            mixed=slice(max(mixing[0].start, 0), min(mixing[-1].end, rows)) if mixing else None,
        )

    return [plan(part) for part in cut(len(batch), size, breaks)]


def _needs_capped_logits(block: OpenBlock) -> bool:
    return any(processor.needs_capped_logits for processor in block.request.processor_states)


def _mixing(batch: SampleBatch, wanting: list[int], part: slice) -> list[Mixing]:
    """Of the blocks with the numbers in `wanting`, those that have rows in this part."""
    starts = (batch.starts - part.start).tolist() if wanting else []
    blocks = (Mixing(batch.blocks[number], starts[number], starts[number + 1]) for number in wanting)
    return [each for each in blocks if each.start < part.stop - part.start and each.end > 0]


def _scoring(batch: SampleBatch, settings: NDArray[np.float32], part: slice, top: int, stage: Stage) -> Scoring | None:
    rows = np.flatnonzero(settings[Setting.LOGPROBS, part] >= 0)
    if not len(rows):
        return None
    keeps_best = batch.per_block(lambda block: block.keeps_best)[part][rows]
    return Scoring(stage(rows), stage(np.where(keeps_best, Stat.BEST, Stat.TOKEN)), top)


def _choices(batch: SampleBatch, stage: Stage) -> Tensor | None:
    """[proposals, the most choices], filled out with token 0."""
    asked = [
        (row, tokens)
        for number, block in enumerate(batch.blocks)
        if block.choices
        for row, tokens in enumerate(block.choices, batch.starts[number])
    ]
    if not asked:
        return None
    ids = np.zeros((len(batch), max(len(tokens) for _, tokens in asked)), np.int64)
    for row, tokens in asked:
        ids[row, : len(tokens)] = tokens
    return stage(ids)
