"""All that is needed to write a commit rule. docs/mixins.md has the guide."""

from unmask.sampler.batch import Flags, SampleBatch
from unmask.sampler.output import SampleOutput
from unmask.sampler.rules import commit_rule

__all__ = ["Flags", "SampleBatch", "SampleOutput", "commit_rule"]
