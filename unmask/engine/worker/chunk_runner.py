"""Runs one chunk of the head on the device. Logits are written only if something has to read them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unmask.engine.worker.chunks import Chunk
from unmask.engine.worker.sampling_state import Setting
from unmask.kernels.interface import Sampled, SamplingMetadata, Stat, soft_cap
from unmask.models.base import Model
from unmask.sampler.processors.base import ChunkProcessor

Processors = Sequence[ChunkProcessor]


class ChunkRunner:
    def __init__(self, model: Model, banned: int, max_rows: int) -> None:
        self._model, self._kernels, self._banned = model, model.kernels, banned
        self.logits = torch.empty(max_rows, model.vocab_size, dtype=torch.float32, device=model.kernels.device)
        self.top_k = self.logits.new_zeros(max_rows)  # of the current chunk, for processors to lower

    def run(self, hidden: Tensor, chunk: Chunk, processors: Processors, results: Tensor) -> None:
        """Writes a row of `results` for each proposal: its stats, its choices' logits, and at the end its scores."""
        model, settings, logits = self._model, chunk.settings, self.logits[: chunk.rows]
        x = hidden.index_select(0, settings[Setting.ROW].view(torch.int32))
        temperature, uniform = settings[Setting.TEMPERATURE], settings[Setting.UNIFORM]
        sampling = SamplingMetadata(temperature, uniform, None, self._banned, model.soft_cap)
        if not chunk.needs_logits and model.has_plain_logits:
            sampled = self._kernels.sample_hidden(x, model.head, logits, sampling, chunk.mixed is not None)
        else:
            model.logits(x, logits)
            sampled = self._sample_logits(logits, sampling, chunk, processors, results[:, len(Stat) :])
        results[:, : len(Stat)] = sampled.stats
        if chunk.mixed and sampled.probabilities is not None:
            _hand_out(model.expected_embedding(sampled.probabilities[chunk.mixed]), chunk, chunk.mixed.start)

    def _sample_logits(
        self, logits: Tensor, sampling: SamplingMetadata, chunk: Chunk, processors: Processors, rest: Tensor
    ) -> Sampled:
        """Also writes to `rest` the choices' logits and the scores, which both come from the unchanged logits."""
        scoring, cap, originals = chunk.scoring, self._model.soft_cap, None
        if chunk.choices is not None:  # in float64, so that tanh rounds alike in any batch
            rest[:, : chunk.choices.shape[1]] = soft_cap(logits.gather(1, chunk.choices).double(), cap)
        if scoring and (chunk.processed or not self._kernels.keeps_logits):
            originals = logits[scoring.rows]
        sampling = self._process_and_filter(logits, sampling, chunk, processors)
        sampled = self._kernels.sample_logits(logits, sampling, chunk.mixed is not None)
        if scoring:
            tokens = sampled.stats[scoring.rows, scoring.token_columns].long()
            source, rows = (logits, scoring.rows) if originals is None else (originals, None)
            scores = self._kernels.score_tokens(source, rows, tokens, scoring.top, cap)
            rest[scoring.rows, -scores.shape[1] :] = scores
        return sampled

    def _process_and_filter(
        self, logits: Tensor, sampling: SamplingMetadata, chunk: Chunk, processors: Processors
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


def _hand_out(embeddings: Tensor, chunk: Chunk, skipped: int) -> None:
    """Copies expected embeddings to the blocks that want them. The chunk's first `skipped` rows have none."""
    for block, start, end in chunk.mixing:
        if block.expected_embedding is None:
            block.expected_embedding = embeddings.new_empty(end - start, embeddings.shape[1])
        first, last = max(start, 0), min(end, chunk.rows)
        block.expected_embedding[first - start : last - start] = embeddings[first - skipped : last - skipped]
