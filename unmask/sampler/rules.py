"""Commit rules, which decide the proposed tokens that a step keeps. docs/mixins.md shows how to write one."""

from __future__ import annotations  # `SamplingParams` imports this module to check names, so it must not import torch

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from unmask.config.registered import USER_RULES, CommitRule
from unmask.config.sampling import SETTINGS
from unmask.sampler.random import Stream, uniform

if TYPE_CHECKING:
    from unmask.sampler.batch import Flags, SampleBatch
    from unmask.sampler.output import SampleOutput

    Rule = Callable[[SampleBatch, SampleOutput], Flags]

QUOTA = ("steps", "min_tokens_per_step")  # the settings behind `batch.quota`
# APD has no function here, since `APDCommitMixin` picks its tokens. The decorator below adds the other rules.
BUILT_IN = {"apd": CommitRule(None, frozenset({*QUOTA, "apd_aggressiveness", "delay_endings"}))}


def commit_rule(*, reads: Iterable[str] = QUOTA) -> Callable[[Rule], Rule]:
    """Registers a function as a commit rule, which a request selects by the function's name.

    The function flags the proposals to keep, in all blocks at once. `reads` names the settings that it depends on.
    A request that gives a setting of another rule is refused.
    """
    settings = frozenset([reads] if isinstance(reads, str) else reads)
    if unknown := sorted(settings - SETTINGS.keys()):
        raise ValueError(f"reads names {unknown[0]!r}, which is no setting; put your own in extra_args")

    def register(rule: Rule) -> Rule:
        if rule.__name__ in BUILT_IN:
            raise ValueError(f"{rule.__name__!r} is a built-in commit rule; give your function another name")
        vars(rule)["reads"] = settings  # for `EngineConfig.commit_rules`
        (BUILT_IN if rule.__module__ == __name__ else USER_RULES)[rule.__name__] = CommitRule(rule, settings)
        return rule

    return register


@commit_rule(reads=[*QUOTA, "rank_by"])
def static(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The best candidates, as many as the quota."""
    return batch.rank(_merit(batch, output)) < batch.quota


@commit_rule(reads=[*QUOTA, "rank_by", "threshold"])
def threshold(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Every candidate above the threshold. If those are fewer than the quota, the best ones up to the quota."""
    confident = batch.masked & (output.confidence > batch.threshold)
    return np.where(batch.count(confident) >= batch.quota, confident, static(batch, output))


@commit_rule(reads=QUOTA)
def left_to_right(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The leftmost candidates, as many as the quota."""
    return np.arange(len(batch)) - batch.starts[batch.block_of] < batch.quota


@commit_rule(reads=[*QUOTA, "threshold"])
def leading(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The leftmost candidates, up to the first that is not above the threshold, and at least as many as the quota."""
    doubtful = output.confidence <= batch.threshold
    so_far, first = doubtful.cumsum(), batch.starts[batch.block_of]
    return (so_far == (so_far - doubtful)[first]) | left_to_right(batch, output)


@commit_rule(reads=["steps"])
def ancestral(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Each candidate with probability 1 / (steps left).

    That is the same as giving each position one of the block's steps at random. Accepting the earliest step that still
    has a candidate skips the empty steps, at no forward.
    """
    due = np.floor(uniform(batch.seeds, batch.positions, 0, Stream.ORDER) * batch.per_block(lambda block: block.steps))
    due[~batch.masked] = np.inf
    return (due == np.minimum.reduceat(due, batch.starts[:-1])[batch.block_of]) & (batch.quota > 0)


@commit_rule(reads=["entropy_bound"])
def entropy_bound(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Takes candidates from the lowest entropy up, and stops once their entropies add up to more than the bound."""
    place = batch.starts[batch.block_of] + batch.rank(-output.entropy)
    ordered = np.empty(len(batch), np.int64)
    ordered[place] = np.nan_to_num(output.entropy) * 2.0**36  # as integers, sums are the same in any batch
    before = ordered.cumsum() - ordered
    spent = (before[place] - before[batch.starts[batch.block_of]]) / 2.0**36
    return (spent <= batch.per_request(lambda params: params.entropy_bound, np.float64)) & (batch.quota > 0)


@commit_rule(reads=["steps"])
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
