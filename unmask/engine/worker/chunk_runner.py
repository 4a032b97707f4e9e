"""Runs one chunk of the head on the device. Logits are written only if something has to read them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from unmask.engine.worker.chunks import Chunk, Scoring
from unmask.engine.worker.sampling_state import Setting
from unmask.kernels.interface import Sampled, SamplingMetadata, soft_cap
from unmask.models.base import Model
from unmask.sampler.processors.base import ChunkProcessor


class ChunkResult(NamedTuple):
    """All but the stats are None unless the chunk asks for them."""

    stats: Tensor
    embeddings: Tensor | None  # of the chunk's `mixed` rows
    choice_logits: Tensor | None = None
    scores: Tensor | None = None  # of the rows of its `scoring`


class ChunkRunner:
    def __init__(self, model: Model, banned: int, max_rows: int) -> None:
        self._model, self._kernels, self._banned = model, model.kernels, banned
        self.logits = torch.empty(max_rows, model.vocab_size, dtype=torch.float32, device=model.kernels.device)
        self.top_k = self.logits.new_zeros(max_rows)  # of the current chunk, for processors to lower

    def run(self, hidden: Tensor, chunk: Chunk, processors: Sequence[ChunkProcessor]) -> ChunkResult:
        model, settings, logits = self._model, chunk.settings, self.logits[: chunk.rows]
        x = hidden.index_select(0, settings[Setting.ROW].view(torch.int32))
        temperature, uniform = settings[Setting.TEMPERATURE], settings[Setting.UNIFORM]
        sampling = SamplingMetadata(temperature, uniform, None, self._banned, model.soft_cap)
        if not chunk.needs_logits and model.has_plain_logits:
            sampled = self._kernels.sample_hidden(x, model.head, logits, sampling, chunk.mixed is not None)
            return ChunkResult(sampled.stats, self._embeddings(sampled, chunk))

        model.logits(x, logits)
        # Choices and log-probabilities come from the model's own logits, as they are before any change.
        choice_logits = scores = originals = None
        if chunk.choices is not None:  # in float64, so that tanh rounds alike in any batch
            choice_logits = soft_cap(logits.gather(1, chunk.choices).double(), model.soft_cap)
        if chunk.scoring and (chunk.processed or not self._kernels.keeps_logits):
            originals = logits[chunk.scoring.rows]
        sampling = self._process_and_filter(logits, sampling, chunk, processors)
        sampled = self._kernels.sample_logits(logits, sampling, chunk.mixed is not None)
        if chunk.scoring:
            scores = self._scores(logits, originals, sampled.stats, chunk.scoring)
        return ChunkResult(sampled.stats, self._embeddings(sampled, chunk), choice_logits, scores)

    def score(self, x: Tensor, tokens: Tensor, top: int) -> Tensor:
        """The log-probabilities of given tokens, one for each row of hidden states."""
        logits = self.logits[: len(x)]
        self._model.logits(x, logits)
        return self._kernels.score_tokens(logits, None, tokens, top, self._model.soft_cap)

    def _process_and_filter(
        self, logits: Tensor, sampling: SamplingMetadata, chunk: Chunk, processors: Sequence[ChunkProcessor]
    ) -> SamplingMetadata:
        """Lets the processors change the logits, and returns how to sample from those."""
        top_k, top_p = chunk.settings[Setting.TOP_K], chunk.settings[Setting.TOP_P]
        if chunk.caps_first:
            self._kernels.cap_logits(logits, sampling.soft_cap)
            sampling = replace(sampling, soft_cap=0.0)
        if chunk.processed:
            top_k = self.top_k[: chunk.rows].copy_(top_k)
            for process in processors:
                process(logits, chunk.proposals)
        # The cap maps -inf to a finite logit, which would unban a token. A finite floor drops such tokens first.
        if not (chunk.filtered or (chunk.processed and sampling.soft_cap)):
            return sampling
        floor = self._kernels.logit_floor(logits, sampling, top_k, top_p)
        return replace(sampling, floor=floor.clamp_(min=torch.finfo(floor.dtype).min) if sampling.soft_cap else floor)

    def _scores(self, logits: Tensor, originals: Tensor | None, stats: Tensor, scoring: Scoring) -> Tensor:
        """`originals` is a copy of the scored rows' logits, if those have been changed since."""
        tokens = stats[scoring.rows, scoring.token_columns].long()
        source, rows = (logits, scoring.rows) if originals is None else (originals, None)
        return self._kernels.score_tokens(source, rows, tokens, scoring.top, self._model.soft_cap)

    def _embeddings(self, sampled: Sampled, chunk: Chunk) -> Tensor | None:
        if sampled.probabilities is None:
            return None
        return self._model.expected_embedding(sampled.probabilities[chunk.mixed])
