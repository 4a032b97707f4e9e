"""The vocabulary head: turns hidden states into proposals, one chunk of rows at a time.

It records no graphs. Its few launches are queued while the forward runs, so the device does not wait for them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.sampling import MAX_LOGPROBS
from unmask.engine.worker.chunk_runner import ChunkRunner
from unmask.engine.worker.chunks import Chunk, Scoring, cut, plan_chunks
from unmask.engine.worker.graphs import row_buckets
from unmask.engine.worker.sampling_state import plain_settings, plan_processors, sampling_settings
from unmask.engine.worker.spares import Spares
from unmask.kernels.interface import Score, Stat
from unmask.kernels.staging import StagingBuffer
from unmask.models.base import Model
from unmask.sampler.batch import SampleBatch
from unmask.sampler.grammar.vocabulary import mask_bytes
from unmask.sampler.output import Proposals, Scores, read_scores
from unmask.sampler.processors import all_processors
from unmask.sampler.processors.base import LogitsProcessor, ProcessorContext
from unmask.sampler.processors.grammar import GrammarMask

STAGED_BYTES = 128  # for each row of a forward: its proposal's settings, and what logits processors send


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Enough rows to pay for reading the head's weights. One chunk is all the logits that ever exist."""
    budget = 2**24 if device.type == "cpu" else 2**29
    return min(max(budget // (4 * vocab_size), 64), 1024)


class Head:
    def __init__(
        self, model: Model, banned: int, max_requests: int, max_rows: int, processors: Sequence[type] = ()
    ) -> None:
        self._model, kernels, vocab_size = model, model.kernels, model.vocab_size
        self.chunk_rows = chunk_rows(vocab_size, kernels.device)
        self._runner = ChunkRunner(model, banned, self.chunk_rows)
        masks = min(max_requests, max_rows) * mask_bytes(vocab_size)
        self._staging = StagingBuffer(kernels.device, STAGED_BYTES * max(max_rows, self.chunk_rows) + masks)
        context = ProcessorContext(kernels, vocab_size, banned, max_requests, self._staging.put, self._runner.top_k)
        self.processors: list[LogitsProcessor] = [kind(context) for kind in all_processors(processors)]
        self.grammar_mask = next(each for each in self.processors if isinstance(each, GrammarMask))

    def propose(self, hidden: Tensor, rows: NDArray[np.int64], batch: SampleBatch) -> Proposals:
        """`rows` says which row of `hidden` predicts each of the batch's proposals. The host never waits in here."""
        faults: dict[str, str] = {}
        self._staging.clear()
        processors = plan_processors(self.processors, batch, faults)
        settings = sampling_settings(batch, rows, self._model.vocab_size)
        has_cap = self._model.soft_cap > 0
        chunks = plan_chunks(batch, settings, bool(processors), has_cap, self.chunk_rows, self._staging.put)
        # Only canvas models have a soft cap, and their first token is never final after one step.
        spares = Spares(batch, settings, self.grammar_mask) if processors and not has_cap else None
        spare_blocks = spares.blocks if spares else []
        self._staging.upload()

        stat_columns = len(Stat) + (0 if chunks[0].choices is None else chunks[0].choices.shape[1])
        score_columns = max(len(Score) + 2 * chunk.scoring.top if chunk.scoring else 0 for chunk in chunks)
        packed = self._runner.logits.new_empty(len(batch) + len(spare_blocks), stat_columns + score_columns)
        if spares and spare_blocks:
            processors.append(partial(spares.draw, packed[len(batch) :, : len(Stat)]))
        for chunk in chunks:
            self._runner.run(hidden, chunk, processors, packed[chunk.proposals])
        return Proposals(packed, stat_columns, faults, spare_blocks)

    def score(self, hidden: Tensor, rows: list[int], tokens: list[int], tops: list[int]) -> list[Scores]:
        """The log-probabilities of given tokens, each with its row and its top-k. It waits for the device."""
        self._staging.clear()
        sources, targets = self._staging.put(np.array([rows, tokens], np.int64))
        self._staging.upload()
        model, top, scores = self._model, min(max(tops), self._model.vocab_size), []
        for part in cut(len(rows), self.chunk_rows):
            logits = self._runner.logits[: part.stop - part.start]
            model.logits(hidden.index_select(0, sources[part]), logits)
            scores.append(model.kernels.score_tokens(logits, None, targets[part], top, model.soft_cap))
        return [read_scores(row, own) for row, own in zip(torch.cat(scores).cpu().numpy(), tops, strict=True)]

    def warm_up_work(self, hidden: Tensor, max_rows: int) -> Iterator[Callable[[], None]]:
        """Calls that between them launch every variant of the head's kernels."""
        mixes = sorted({False, self._model.conditions_itself})
        for rows, mixed in product(row_buckets(min(max_rows, self.chunk_rows)), mixes):  # Only products vary by rows.
            yield partial(self._rehearse, hidden, rows, mixed, scored=False)
            yield partial(self._rehearse, hidden, rows, mixed)
        for mixed, filtered, caps_first in product(mixes, (False, True), sorted({False, self._model.soft_cap > 0})):
            yield partial(self._rehearse, hidden, 1, mixed, filtered=filtered, caps_first=caps_first)

    def profile_run(self, hidden: Tensor) -> None:
        """Runs all that the costliest chunk can ask for."""
        self._rehearse(hidden, self.chunk_rows, self._model.conditions_itself, filtered=True, processed=True)
        untouched = self._runner.logits.clone()  # A step with log-probabilities holds this while processors run.
        for processor in self.processors:
            processor.warm_up(untouched)

    def _rehearse(
        self,
        hidden: Tensor,
        rows: int,
        mixed: bool,
        scored: bool = True,
        processed: bool = False,
        caps_first: bool = False,
        filtered: bool = False,
    ) -> None:
        """Runs a chunk of this kind on the first row of `hidden`, and drops its results."""
        self._staging.clear()
        zeros = np.zeros(rows, np.int64)
        settings, first = self._staging.put(plain_settings(zeros)), self._staging.put(zeros)
        self._staging.upload()
        scoring = Scoring(first, first, min(MAX_LOGPROBS, self._model.vocab_size)) if scored else None
        chunk = Chunk(slice(0, rows), settings, processed, caps_first, filtered, scoring=scoring)
        results = self._runner.logits.new_empty(rows, len(Stat) + len(Score) + 2 * MAX_LOGPROBS)
        self._runner.run(hidden, replace(chunk, mixed=chunk.proposals) if mixed else chunk, (), results)
