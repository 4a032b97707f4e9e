"""Draws a *spare* for the first token of an answer with a grammar: one that the grammar allows.

The answer's first step runs as a free one. If the grammar rejects its first token, the spare takes that token's place,
and the step need not run again. Processors, commit rules and mixins never see a spare, so it changes no valid answer.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.engine.worker.sampling_state import Setting, is_filtered
from unmask.kernels.interface import SamplingMetadata
from unmask.sampler.batch import SampleBatch
from unmask.sampler.grammar.vocabulary import Mask
from unmask.sampler.processors.grammar import GrammarMask
from unmask.sampler.random import Stream, uniform


def _wanting(batch: SampleBatch) -> tuple[dict[int, int], list[Mask]]:
    """The numbers of the blocks that are to have a spare, each with its place in a list of masks, and that list."""
    wanted: dict[int, int] = {}
    masks: list[Mask] = []
    mask_numbers: dict[Hashable, int | None] = {}  # Answers of the same form share one.
    for number, block in enumerate(batch.blocks):
        constraint = block.request.constraint
        if not (constraint and constraint.wants_spare and constraint.frontier in block.candidates[:1]):
            continue
        too_short = bool(block.request.params.min_tokens)
        if (key := (constraint.form, too_short)) not in mask_numbers:
            mask = constraint.first_mask(too_short)
            # A forced token needs no spare, and the tokens after it should be proposed with it in view.
            has_choice = np.unpackbits(mask).sum() > 1
            mask_numbers[key] = len(masks) if has_choice else None
            masks.append(mask)
        if (mask_number := mask_numbers[key]) is not None:
            wanted[number] = mask_number
    return wanted, masks


class Spares:
    """One step's spares. They are drawn from a copy of the logits, after all processors have changed those."""

    def __init__(self, batch: SampleBatch, settings: NDArray[np.float32], grammar_mask: GrammarMask) -> None:
        wanted, masks = _wanting(batch)
        self.blocks = numbers = list(wanted)  # whose first proposal gets one
        if not wanted:
            return
        self._grammar_mask, stage = grammar_mask, grammar_mask.context.stage
        self._rows = batch.starts.take(numbers)
        self._sent_rows, self._mask_numbers = stage(self._rows), stage(np.array(list(wanted.values())))
        self._masks = stage(np.stack(masks).view(np.int32))

        # The draw that gave a rejected token would bias its spare, so a spare takes the draw of the next step.
        own = settings.take(self._rows, axis=1)
        if (sampled := own[Setting.UNIFORM] >= 0).any():
            seeds, steps = batch.seeds[self._rows], [batch.blocks[number].request.draw_step + 1 for number in numbers]
            own[Setting.UNIFORM, sampled] = uniform(seeds, batch.positions[self._rows], steps, Stream.TOKEN)[sampled]
        self._is_filtered = bool(is_filtered(own).any())
        self._settings = stage(own)

    def draw(self, stats: Tensor, logits: Tensor, chunk: slice) -> None:
        """Writes the spares of one chunk's proposals to their rows of `stats`, which has a row for each spare."""
        part = slice(*self._rows.searchsorted([chunk.start, chunk.stop]).tolist())
        if part.start == part.stop:
            return
        context, settings = self._grammar_mask.context, self._settings[:, part]
        own = logits.index_select(0, self._sent_rows[part] - chunk.start)
        own += self._grammar_mask.bias(self._masks.index_select(0, self._mask_numbers[part]))
        sampling = SamplingMetadata(settings[Setting.TEMPERATURE], settings[Setting.UNIFORM], banned=context.mask_id)
        if self._is_filtered:
            floor = context.kernels.logit_floor(own, sampling, settings[Setting.TOP_K], settings[Setting.TOP_P])
            sampling = replace(sampling, floor=floor)
        stats[part] = context.kernels.reduce_vocab(own, sampling)
