"""The commit stage: rules pick the tokens to keep, and mixins adjust them. An error ends only its own request."""

import logging
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from unmask.config.registered import commit_rules
from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.output import SampleOutput

logger = logging.getLogger(__name__)


class SamplerMixin:
    """Override `postprocess`, call `super().postprocess(batch, output)` first, then change `output` in place."""

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        """Applies each request's commit rule."""
        for name, rule in commit_rules().items():
            if rule.accept and name in batch.commits:
                output.accepted |= rule.accept(batch, output) & batch.commits[name] & batch.masked

    def on_finish(self, request: SampleRequest, finish_reason: str) -> None:
        """Called once for every answer, however its request has ended. An override calls `super()` too."""


class Sampler:
    def __init__(self, mixins: list[type], vocab_size: int) -> None:
        """Each mixin calls the next before it does its own work, so the first of `mixins` makes the last change."""
        bases = dict.fromkeys(mixin for mixin in mixins if mixin is not SamplerMixin)
        self._mixins: SamplerMixin = type("Mixins", (*bases, SamplerMixin), {})()
        self._vocab_size = vocab_size

    def commit(self, batch: SampleBatch, stats: NDArray[np.float32]) -> tuple[SampleOutput, dict[str, str]]:
        """The step's output, and the reason for each request that has to end."""
        output = SampleOutput(batch, stats)
        faults: dict[str, str] = {}
        if self._attempt(batch, output):
            output, faults = self._commit_one_by_one(batch, stats)
        output.accepted |= batch.certain
        outside = (output.tokens < 0) | (output.tokens >= self._vocab_size)
        for broken, reason in (
            (np.isnan(output.raw_confidence), "the model's logits are not finite"),
            (outside, "a sampler mixin wrote a token outside the vocabulary"),
        ):
            for block in batch.block_of[broken].tolist():
                faults.setdefault(batch.blocks[block].request.id, reason)
        return output, faults

    def finish(self, request: SampleRequest, finish_reason: str) -> None:
        """Tells the mixins that an answer has ended."""
        try:
            self._mixins.on_finish(request, finish_reason)
        except Exception:  # The answer is already complete, so an error here changes nothing.
            logger.exception("A sampler mixin failed at the end of request %s", request.id)

    def _attempt(self, batch: SampleBatch, output: SampleOutput) -> Exception | None:
        try:
            self._mixins.postprocess(batch, output)
        except Exception as error:  # noqa: BLE001 - mixins are users' code, and must not take other requests down
            return error
        return None

    def _commit_one_by_one(self, batch: SampleBatch, stats: NDArray[np.float32]) -> tuple[SampleOutput, dict[str, str]]:
        """Finds the requests on which a mixin fails."""
        output, faults, start = SampleOutput(batch, stats), {}, 0
        for request, blocks in groupby(batch.blocks, lambda block: block.request):
            alone = SampleBatch(list(blocks))
            rows = slice(start, start + len(alone))
            part = SampleOutput(alone, stats[rows])
            if error := self._attempt(alone, part):
                logger.error("A commit rule or a sampler mixin failed on request %s", request.id, exc_info=error)
                faults[request.id] = f"a commit rule or a sampler mixin raised {error!r}"
            output.tokens[rows], output.accepted[rows], output.edited[rows] = part.tokens, part.accepted, part.edited
            start = rows.stop
        return output, faults
