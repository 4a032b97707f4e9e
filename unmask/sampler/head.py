"""The vocabulary head: turns hidden states into proposals, one chunk of logits at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.kernels.interface import Kernels, SamplingMetadata, Stat
from unmask.kernels.reference import soft_cap
from unmask.sampler.batch import OpenBlock, SampleBatch
from unmask.sampler.output import Scores
from unmask.sampler.random import Stream

MIN_TEMPERATURE = 1e-6  # below this a draw is the argmax anyway, and logits / temperature could overflow


class Projection(Protocol):
    """The model's side of the head."""

    vocab_size: int
    soft_cap: float

    def logits(self, hidden: Tensor, out: Tensor) -> None: ...

    def expected_embedding(self, probabilities: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Proposals:
    """Still on the device."""

    packed: Tensor  # float32 [proposals, columns]: the stats, then those of `_score` if any request wants them
    stat_columns: int  # len(Stat), and the logits of the blocks' `choices`
    faults: dict[str, str] = field(default_factory=dict)  # the reason for each request that has to end

    def to_host(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The step's one wait for the device: the stats, and the scores to read with `read_scores`."""
        packed = self.packed.cpu().numpy()
        return packed[:, : self.stat_columns], packed[:, self.stat_columns :]


def read_scores(row: NDArray[np.float32], top: int) -> Scores:
    token, logprob, rank, *rest = row.tolist()
    ids, values = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    return Scores(int(token), logprob, int(rank), [(int(i), value) for i, value in zip(ids, values, strict=True)][:top])


class Head:
    def __init__(self, kernels: Kernels, projection: Projection, banned: int) -> None:
        self._kernels = kernels
        self._projection = projection
        self._banned = banned
        # Enough rows to pay for streaming the head's weights. The buffer is all the logits that ever exist.
        budget = 2**24 if kernels.device.type == "cpu" else 2**29
        self.chunk_rows = min(max(budget // (4 * projection.vocab_size), 64), 1024)
        self._buffer = torch.empty(self.chunk_rows, projection.vocab_size, dtype=torch.float32, device=kernels.device)

    def propose(self, hidden: Tensor, rows: NDArray[np.int64], batch: SampleBatch) -> Proposals:
        """`rows` says which row of `hidden` predicts each of the batch's proposals."""
        temperature, uniform, top_k, top_p = settings = _settings(batch)
        filtered = (top_k > 0) | (top_p < 1)
        temperature, uniform, top_k, top_p = self._upload(settings)
        top = max((params.logprobs for params in batch.params if params.logprobs is not None), default=None)
        scored = batch.per_request(lambda params: params.logprobs is not None) if top is not None else None
        kept = None if scored is None else self._upload(batch.per_block(_kept_column, np.int64))
        signalled = np.array(
            [number for number, block in enumerate(batch.blocks) if block.wants_expected_embedding], np.int64
        )
        penalties = self._penalties(batch)
        choices = self._choices(batch)
        stat_columns = len(Stat) + (0 if choices is None else choices.shape[1])
        width = stat_columns + (0 if top is None else self._score_width(top))
        packed = torch.zeros(len(batch), width, dtype=torch.float32, device=hidden.device)

        for chunk, logits in self._chunks(hidden, rows):
            wanted = None if scored is None or not scored[chunk].any() else self._upload(np.flatnonzero(scored[chunk]))
            untouched = None if wanted is None else logits[wanted]
            if choices is not None:
                chosen = logits.gather(1, choices[chunk]).double()  # so that tanh rounds alike in any batch
                packed[chunk, len(Stat) : stat_columns] = soft_cap(chosen, self._projection.soft_cap)
            for penalty in penalties:
                penalty.apply(logits, chunk)
            sampling = SamplingMetadata(
                temperature[chunk], uniform[chunk], None, self._banned, self._projection.soft_cap
            )
            if filtered[chunk].any():
                floor = self._kernels.logit_floor(logits, sampling, top_k[chunk], top_p[chunk])
                sampling = SamplingMetadata(
                    sampling.temperature, sampling.uniform, floor, sampling.banned, sampling.soft_cap
                )
            here = _blocks_within(chunk, batch, signalled)
            packed[chunk, : len(Stat)] = stats = self._kernels.reduce_vocab(logits, sampling, bool(here))
            if here:
                self._write_signals(logits, chunk, batch, here)
            if wanted is not None and untouched is not None and kept is not None:
                tokens = stats[wanted, kept[chunk][wanted]].long()
                packed[chunk][wanted, stat_columns:] = self._score(untouched, tokens, top or 0)
        return Proposals(packed, stat_columns)

    def score(self, hidden: Tensor, rows: NDArray[np.int64], tokens: list[int], top: int) -> list[Scores]:
        """The log-probabilities of given tokens, each under the logits of its row."""
        targets = self._upload(np.array(tokens, np.int64))
        parts = [self._score(logits, targets[chunk], top) for chunk, logits in self._chunks(hidden, rows)]
        return [read_scores(row, top) for row in torch.cat(parts).cpu().numpy()]

    def _chunks(self, hidden: Tensor, rows: NDArray[np.int64]) -> Iterator[tuple[slice, Tensor]]:
        indices = self._upload(rows)
        for start in range(0, len(rows), self.chunk_rows):
            chunk = slice(start, min(start + self.chunk_rows, len(rows)))
            logits = self._buffer[: chunk.stop - start]
            self._projection.logits(hidden.index_select(0, indices[chunk]), logits)
            yield chunk, logits

    def _write_signals(self, probabilities: Tensor, chunk: slice, batch: SampleBatch, numbers: list[int]) -> None:
        """Only the product with the embedding table outlives a chunk, so no request ever holds logits."""
        starts = (batch.starts - chunk.start).tolist()
        first, last = max(starts[numbers[0]], 0), min(starts[numbers[-1] + 1], len(probabilities))
        mixed = self._projection.expected_embedding(probabilities[first:last])
        for number in numbers:
            block, start, end = batch.blocks[number], starts[number], starts[number + 1]
            if block.expected_embedding is None:
                block.expected_embedding = mixed.new_empty(end - start, mixed.shape[1])
            low, high = max(start, first), min(end, last)
            block.expected_embedding[low - start : high - start] = mixed[low - first : high - first]

    def _score_width(self, top: int) -> int:
        return 3 + 2 * min(top, self._projection.vocab_size)

    def _score(self, logits: Tensor, tokens: Tensor, top: int) -> Tensor:
        """Columns: the token, its log-probability, its rank, the `top` likeliest ids, and their log-probabilities."""
        logprobs = soft_cap(logits, self._projection.soft_cap).log_softmax(dim=-1)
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
        return self._upload(ids)

    def _penalties(self, batch: SampleBatch) -> list["_Penalty"]:
        penalties = []
        for number, params in enumerate(batch.params):
            if params.repetition_penalty not in (None, 1.0):
                request = batch.blocks[number].request
                seen = np.fromiter(set(request.tokens[request.penalty_start :]) - {self._banned}, np.int64)
                start, end = batch.starts[number : number + 2].tolist()
                penalties.append(_Penalty(start, end, self._upload(seen), params.repetition_penalty or 1.0))
        return penalties

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._kernels.device, non_blocking=True)


@dataclass(frozen=True, slots=True)
class _Penalty:
    """The repetition penalty on proposals [start, end)."""

    start: int
    end: int
    seen: Tensor
    factor: float

    def apply(self, logits: Tensor, chunk: slice) -> None:
        if self.start < chunk.stop and self.end > chunk.start:
            rows = logits[max(self.start - chunk.start, 0) : self.end - chunk.start]
            values = rows.index_select(1, self.seen)
            rows.index_copy_(1, self.seen, torch.where(values < 0, values * self.factor, values / self.factor))


def _kept_column(block: OpenBlock) -> Stat:
    return Stat.BEST if block.keeps_best else Stat.TOKEN


def _blocks_within(chunk: slice, batch: SampleBatch, numbers: NDArray[np.int64]) -> list[int]:
    """Those of the blocks `numbers` that have proposals in the chunk."""
    return numbers[(batch.starts[numbers] < chunk.stop) & (batch.starts[numbers + 1] > chunk.start)].tolist()


def _settings(batch: SampleBatch) -> NDArray[np.float32]:
    """[4, proposals]: temperature, uniform, top-k and top-p. Temperature 0 is the argmax of the plain softmax."""
    per_block = [
        (max(block.temperature, MIN_TEMPERATURE), -block.greedy, max(params.top_k or 0, 0), params.top_p)
        if block.temperature
        else (1.0, -1.0, 0.0, 1.0)
        for block, params in zip(batch.blocks, batch.params, strict=True)
    ]
    settings = np.array(per_block, np.float32).T.repeat(batch.counts, axis=1)
    if (drawn := settings[1] == 0).any():
        settings[1] = np.where(drawn, batch.uniform(Stream.TOKEN), -1)
    return np.ascontiguousarray(settings)
