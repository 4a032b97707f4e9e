"""The built-in sampler mixins, and all that is needed to write another."""

from unmask.mixins.apd import APDCommitMixin
from unmask.mixins.edit_writes import EditWritesMixin
from unmask.sampler.batch import OpenBlock, SampleBatch
from unmask.sampler.output import SampleOutput
from unmask.sampler.sampler import SamplerMixin

__all__ = ["APDCommitMixin", "EditWritesMixin", "OpenBlock", "SampleBatch", "SampleOutput", "SamplerMixin"]
