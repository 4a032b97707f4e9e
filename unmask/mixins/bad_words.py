"""Keeps the tokens that one step writes from spelling a bad word between them."""

from itertools import groupby

import numpy as np

from unmask.sampler.bad_words import BadWords
from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.output import SampleOutput
from unmask.sampler.sampler import SamplerMixin


class BadWordsMixin(SamplerMixin):
    """Takes the writes from left to right, and withholds each that would complete a word.

    The logits processor has checked each against the tokens that were there before, so the first is never withheld.
    """

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        super().postprocess(batch, output)
        blocks = batch.blocks
        numbers = [number for number, block in enumerate(blocks) if block.request.bad_words and not block.keeps_best]
        written = np.flatnonzero(output.written()) if numbers else batch.starts[:0]
        for request, group in groupby(numbers, lambda number: blocks[number].request):
            own = list(group)
            first, last = written.searchsorted(batch.starts[[own[0], own[-1] + 1]])
            if last - first > 1 and request.bad_words and request.bad_words.reach:
                _withhold(request.bad_words, request, written[first:last].tolist(), output)


def _withhold(words: BadWords, request: SampleRequest, proposals: list[int], output: SampleOutput) -> None:
    positions, answer = output.batch.positions[proposals].tolist(), request.answer
    start, tokens = words.near(positions, request.tokens, answer)
    for position, token, proposal in sorted(zip(positions, output.tokens[proposals].tolist(), proposals, strict=True)):
        if position >= answer.stop:
            return
        if token in words.completing(tokens, position - start):
            output.accepted[proposal] = output.edited[proposal] = False
        else:
            tokens[position - start] = token
