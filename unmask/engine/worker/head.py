"""The vocabulary head: turns hidden states into proposals, one chunk of logits at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.engine.worker.graphs import Graphs, row_bucket, row_buckets
from unmask.engine.worker.sampling_state import SamplingState, Setting, plain_settings
from unmask.grammars.vocabulary import mask_bytes
from unmask.kernels.interface import SamplingMetadata, Stat
from unmask.kernels.reference import soft_cap
from unmask.kernels.staging import StagingBuffer
from unmask.logits_processors import LogitsProcessor, ProcessorContext
from unmask.logits_processors.bans import BadWordEndings, DecoderBans, MinTokens
from unmask.logits_processors.bias import TokenBias
from unmask.logits_processors.grammar import GrammarMask
from unmask.logits_processors.min_p import MinP
from unmask.logits_processors.penalties import OutputPenalties, RepetitionPenalty
from unmask.models.base import Model
from unmask.sampler.batch import SampleBatch
from unmask.sampler.output import Proposals, Scores, read_scores
from unmask.sampler.params import MAX_LOGPROBS

STAGED_BYTES = 128  # for each row of a forward: its proposal's settings, and what logits processors send
# In vLLM's order. Users' processors follow them, and min-p comes last, since it filters what all the others leave.
BUILT_IN = (GrammarMask, TokenBias, BadWordEndings, MinTokens, DecoderBans, RepetitionPenalty, OutputPenalties)


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """Enough rows to pay for reading the head's weights. One chunk is all the logits that ever exist."""
    budget = 2**24 if device.type == "cpu" else 2**29
    return min(max(budget // (4 * vocab_size), 64), 1024)


class Head:
    """With graphs, a chunk is two replays, the projection and the sampling, with logits processors between.

    These are not part of the forward's graph because the count of proposals does not follow from the count of rows.
    """

    def __init__(
        self, model: Model, banned: int, max_requests: int, max_rows: int, processors: Sequence[type] = ()
    ) -> None:
        self._model, self._kernels, self._banned = model, model.kernels, banned
        device = model.kernels.device
        self.chunk_rows = chunk_rows(model.vocab_size, device)
        self.graphs: Graphs | None = None
        masks = min(max_requests, max_rows) * mask_bytes(model.vocab_size)
        self._staging = StagingBuffer(device, STAGED_BYTES * max(max_rows, self.chunk_rows) + masks)
        # A chunk's static buffers.
        floats = partial(torch.zeros, dtype=torch.float32, device=device)
        self._settings = torch.from_numpy(plain_settings(np.zeros(0, np.int64), self.chunk_rows)).to(device)
        self._logits = torch.empty(self.chunk_rows, model.vocab_size, dtype=torch.float32, device=device)
        self._stats = floats(self.chunk_rows, len(Stat))
        self._embeddings = floats(self.chunk_rows * model.conditions_itself, model.hidden_size).to(model.kernels.dtype)
        top_k = self._settings[Setting.TOP_K]
        context = ProcessorContext(model.kernels, model.vocab_size, banned, max_requests, self._staging.put, top_k)
        self.processors: list[LogitsProcessor] = [kind(context) for kind in (*BUILT_IN, *processors, MinP)]
        self._state = SamplingState(max_requests, self.processors)

    def propose(self, hidden: Tensor, rows: NDArray[np.int64], batch: SampleBatch) -> Proposals:
        """`rows` says which row of `hidden` predicts each of the batch's proposals. The host never waits in here."""
        faults: dict[str, str] = {}
        self._staging.clear()
        processors = self._state.plan_processors(batch, faults)
        # The kernels take one cap for a whole chunk, so rows that are capped here are in chunks of their own.
        capped = self._state.capped_first(batch) if processors and self._cap else np.zeros(len(rows), np.bool_)
        chunks = self._cut(len(rows), (np.flatnonzero(capped[1:] != capped[:-1]) + 1).tolist())
        settings = self._state.settings(batch, rows, self._padding(chunks))
        sent = self._staging.put(settings)
        choices, top = self._choices(batch), int(settings[Setting.LOGPROBS].max())
        scored = np.flatnonzero(settings[Setting.LOGPROBS] >= 0)
        if top >= 0:
            kept = batch.per_block(lambda block: Stat.BEST if block.keeps_best else Stat.TOKEN, np.int64)
            in_chunk = np.concatenate([np.arange(chunk.stop - chunk.start) for chunk in chunks])
            scored_rows, kept_columns = self._staging.put(np.stack([in_chunk[scored], kept[scored]]))
        self._staging.upload()

        filtered = (settings[Setting.TOP_K] > 0) | (settings[Setting.TOP_P] < 1)
        mixing = np.array([n for n, block in enumerate(batch.blocks) if block.wants_expected_embedding], np.int64)
        stat_columns = len(Stat) + (0 if choices is None else choices.shape[1])
        width = stat_columns + (0 if top < 0 else 3 + 2 * min(top, self._model.vocab_size))
        packed = self._stats.new_empty(len(batch), width)
        for chunk, padded, logits in self._project(hidden, sent, chunks):
            first, last = scored.searchsorted([chunk.start, chunk.stop])
            if last > first:
                untouched = logits[scored_rows[first:last]]
            if choices is not None:
                picked = logits.gather(1, choices[chunk]).double()  # so that tanh rounds alike in any batch
                packed[chunk, len(Stat) : stat_columns] = soft_cap(picked, self._cap)
            cap = self._cap_now(logits) if capped[chunk.start] else self._cap
            for process in processors:
                process(logits, chunk)
            here = mixing[(batch.starts[mixing] < chunk.stop) & (batch.starts[mixing + 1] > chunk.start)].tolist()
            starts = (batch.starts - chunk.start).tolist() if here else []
            mixed = range(max(starts[here[0]], 0), min(starts[here[-1] + 1], len(logits))) if here else range(0)
            # A soft cap would turn a processor's -inf into a finite logit, and the floor keeps it out.
            self._run(*self._sampling(padded, bool(filtered[chunk].any() or (processors and cap)), mixed, cap))
            packed[chunk, : len(Stat)] = self._stats[: len(logits)]
            for number in here:
                self._keep_embedding(batch, number, starts[number], starts[number + 1], len(logits))
            if last > first:
                wanted = scored_rows[first:last]
                tokens = self._stats[wanted, kept_columns[first:last]].long()
                packed[chunk][wanted, stat_columns:] = self._score(untouched, tokens, top)
        return Proposals(packed, stat_columns, faults)

    def score(self, hidden: Tensor, rows: NDArray[np.int64], tokens: list[int], top: int) -> list[Scores]:
        """The log-probabilities of given tokens, each under the logits of its row. It waits for the device."""
        self._staging.clear()
        chunks = self._cut(len(rows))
        sent = self._staging.put(plain_settings(rows, self._padding(chunks)))
        targets = self._staging.put(np.array(tokens, np.int64))
        self._staging.upload()
        parts = [self._score(logits, targets[chunk], top) for chunk, _, logits in self._project(hidden, sent, chunks)]
        return [read_scores(row, top) for row in torch.cat(parts).cpu().numpy()]

    def graph_work(self, hidden: Tensor, max_rows: int) -> Iterator[tuple[Hashable, Callable[[], None]]]:
        """Every graph that a step can ask for, with its key."""
        mixes, caps = dict.fromkeys([False, self._model.conditions_itself]), dict.fromkeys([self._cap, 0.0])
        for rows in row_buckets(row_bucket(max_rows, self.chunk_rows)):
            yield self._projection(hidden, rows)
            for floor, mix, cap in product((False, True), mixes, caps):
                yield self._sampling(rows, floor, range(mix), cap)

    def profile_run(self, hidden: Tensor) -> None:
        """Runs all that the costliest chunk can ask for."""
        self._run(*self._projection(hidden, self.chunk_rows))
        untouched = self._logits.clone()
        for processor in self.processors:
            processor.warm_up(self._logits)
        self._run(*self._sampling(self.chunk_rows, True, range(len(self._embeddings)), self._cap))
        self._score(untouched, self._stats[:, Stat.TOKEN].long(), MAX_LOGPROBS)

    @property
    def _cap(self) -> float:
        return self._model.soft_cap

    def _cap_now(self, logits: Tensor) -> float:
        """Applies the soft cap in place, and returns the one that is left to apply, which is none."""
        for part in logits if logits.device.type == "cpu" else [logits]:  # by rows, tanh rounds alike in any batch
            part.div_(self._cap).tanh_().mul_(self._cap)
        return 0.0

    def _cut(self, count: int, breaks: Sequence[int] = ()) -> list[slice]:
        """The chunks of so many proposals. One starts at each of the breaks."""
        size, runs = self.chunk_rows, pairwise([0, *breaks, count])
        return [slice(start, min(start + size, end)) for first, end in runs for start in range(first, end, size)]

    def _padded(self, chunk: slice) -> int:
        rows = chunk.stop - chunk.start
        return row_bucket(rows, self.chunk_rows) if self.graphs else rows

    def _padding(self, chunks: list[slice]) -> int:
        """A chunk is padded with the rows that follow it, so these are needed after the last proposal."""
        return max(chunk.start + self._padded(chunk) for chunk in chunks) - chunks[-1].stop

    def _project(self, hidden: Tensor, settings: Tensor, chunks: list[slice]) -> Iterator[tuple[slice, int, Tensor]]:
        """Each chunk's proposals, its rows with any padding, and the logits of the proposals."""
        for chunk in chunks:
            padded = self._padded(chunk)
            self._settings[:, :padded] = settings[:, chunk.start : chunk.start + padded]
            self._run(*self._projection(hidden, padded))
            yield chunk, padded, self._logits[: chunk.stop - chunk.start]

    def _run(self, key: Hashable, work: Callable[[], None]) -> None:
        return self.graphs.run(key, work) if self.graphs else work()

    def _projection(self, hidden: Tensor, rows: int) -> tuple[Hashable, Callable[[], None]]:
        """With graphs, `hidden` is always the runner's static buffer."""

        def project() -> None:
            wanted = self._settings[Setting.ROW, :rows].view(torch.int32)
            self._model.logits(hidden.index_select(0, wanted), self._logits[:rows])

        return ("project", rows), project

    def _sampling(self, rows: int, filtered: bool, mixed: range, cap: float) -> tuple[Hashable, Callable[[], None]]:
        """The rows `mixed` also get their expected embeddings. In a graph that is all rows or none."""
        mixed = range(rows) if mixed and self.graphs else mixed

        def sample() -> None:
            logits, (_, temperature, uniform, top_k, top_p, _) = self._logits[:rows], self._settings[:, :rows]
            sampling = SamplingMetadata(temperature, uniform, None, self._banned, cap)
            if filtered:
                floor = self._kernels.logit_floor(logits, sampling, top_k, top_p)
                floor = floor.clamp_(min=torch.finfo(floor.dtype).min) if cap else floor
                sampling = SamplingMetadata(temperature, uniform, floor, self._banned, cap)
            self._stats[:rows] = self._kernels.reduce_vocab(logits, sampling, bool(mixed))
            if mixed:
                own = slice(mixed.start, mixed.stop)
                self._embeddings[own] = self._model.expected_embedding(logits[own])

        return ("sample", rows, filtered, bool(mixed), cap), sample

    def _keep_embedding(self, batch: SampleBatch, number: int, start: int, end: int, rows: int) -> None:
        """For the block at rows [start, end) of the chunk, which it may overhang. No request ever holds logits."""
        block, first, last = batch.blocks[number], max(start, 0), min(end, rows)
        if block.expected_embedding is None:
            block.expected_embedding = self._embeddings.new_empty(end - start, self._model.hidden_size)
        block.expected_embedding[first - start : last - start] = self._embeddings[first:last]

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> Tensor:
        """Columns: the token, its log-probability, its rank, the `top` likeliest ids, and their log-probabilities."""
        logprobs = soft_cap(logits, self._cap).log_softmax(dim=-1)
        own = logprobs.gather(1, tokens[:, None])
        rank = (logprobs > own).sum(dim=-1, keepdim=True, dtype=torch.int32) + 1
        values, ids = logprobs.topk(min(top, logits.shape[1]), dim=-1)
        return torch.cat([tokens[:, None].float(), own, rank.float(), ids.float(), values], dim=1)

    def _choices(self, batch: SampleBatch) -> Tensor | None:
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
        return self._staging.put(ids)
