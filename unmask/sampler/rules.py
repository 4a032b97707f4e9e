"""Commit rules. Each is one function that flags, over all blocks at once, the candidates that it would accept.

A rule should accept at least one in every block whose quota is above 0. List a new one in `RULES`, in `Commit` in
params.py, and in `RULES_OF` in decoders/masked.py under each setting that it honours.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from unmask.sampler.batch import Flags, SampleBatch
from unmask.sampler.output import SampleOutput
from unmask.sampler.random import Stream, uniform


def static(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The quota's worth of best candidates."""
    return batch.rank(_merit(batch, output)) < batch.quota


def threshold(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Every candidate above the threshold, or the quota's worth of best ones if that is more."""
    confident = batch.masked & (output.confidence > batch.threshold)
    return np.where(batch.count(confident) >= batch.quota, confident, static(batch, output))


def left_to_right(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The quota's worth of leftmost candidates."""
    return np.arange(len(batch)) - batch.starts[batch.block_of] < batch.quota


def ancestral(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Each candidate with probability 1 / (steps left).

    That is the same as giving each position one of the block's steps at random. Accepting the earliest step that still
    has a candidate skips the empty steps, at no forward.
    """
    due = np.floor(uniform(batch.seeds, batch.positions, 0, Stream.ORDER) * batch.per_block(lambda block: block.steps))
    due[~batch.masked] = np.inf
    return (due == np.minimum.reduceat(due, batch.starts[:-1])[batch.block_of]) & (batch.quota > 0)


def entropy_bound(batch: SampleBatch, output: SampleOutput) -> Flags:
    """In order of rising entropy, each candidate for which the entropies before it sum to at most the bound."""
    place = batch.starts[batch.block_of] + batch.rank(-output.entropy)
    ordered = np.empty(len(batch), np.int64)
    ordered[place] = np.nan_to_num(output.entropy) * 2.0**36  # as integers, sums are the same in any batch
    before = ordered.cumsum() - ordered
    spent = (before[place] - before[batch.starts[batch.block_of]]) / 2.0**36
    return (spent <= batch.per_request(lambda params: params.entropy_bound, np.float64)) & (batch.quota > 0)


def refine(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Every candidate above the round's threshold, and in the last round all of them."""
    bar = batch.per_block(
        lambda block: refine_threshold(block.step) if block.step < block.steps - 1 else -1, np.float32
    )
    return output.confidence > bar


def refine_threshold(step: int) -> float:
    return 0.7 - 0.1 * step


def _merit(batch: SampleBatch, output: SampleOutput) -> NDArray[np.float32]:
    merit = output.confidence
    for name, score in (("margin", output.margin), ("entropy", -output.entropy)):
        if name in batch.rankings:
            merit = np.where(batch.rankings[name], score, merit)
    return merit


RULES: dict[str, Callable[[SampleBatch, SampleOutput], Flags]] = {
    rule.__name__: rule for rule in (static, threshold, left_to_right, ancestral, entropy_bound, refine)
}
