"""A commit rule of your own.

unmask generate --commit-rules examples/clear_lead.py:clear_lead --commit clear_lead --threshold 0.5 "sort 7 3 9 1"
"""

from unmask.rules import Flags, SampleBatch, SampleOutput, commit_rule


@commit_rule(reads=["threshold", "steps", "min_tokens_per_step"])
def clear_lead(batch: SampleBatch, output: SampleOutput) -> Flags:
    """Keeps each token whose position has a favourite that leads by more than `threshold`."""
    threshold = batch.per_request(lambda params: params.threshold, float)
    best = batch.rank(output.margin) < batch.quota  # so that every step makes progress
    return (output.margin > threshold) | best
