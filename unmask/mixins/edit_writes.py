"""Edit writes: a confident proposal replaces a token that its block already holds."""

import numpy as np

from unmask.sampler.batch import SampleBatch
from unmask.sampler.output import SampleOutput
from unmask.sampler.sampler import SamplerMixin


class EditWritesMixin(SamplerMixin):
    """Adds the edits of the blocks with an `edit_threshold` to the step's writes."""

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        super().postprocess(batch, output)
        if batch.masked.all():
            return
        editable = ~batch.masked
        current = [block.request.tokens[position] for block in batch.blocks for position in block.editable]
        confident = output.confidence > batch.per_block(lambda block: block.edit_threshold, np.float32)
        output.edited[editable] = confident[editable] & (output.tokens[editable] != current)
