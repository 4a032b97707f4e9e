"""APD confidence commit: a threshold that falls as the block ages."""

import numpy as np
from numpy.typing import NDArray

from unmask.sampler.batch import Flags, SampleBatch
from unmask.sampler.output import SampleOutput
from unmask.sampler.sampler import SamplerMixin

PLATEAU = 0.15  # the share of a block's steps before the threshold starts to fall from 0.9 to 0.5


class APDCommitMixin(SamplerMixin):
    """Decides the accepted positions of the requests with commit="apd"."""

    def postprocess(self, batch: SampleBatch, output: SampleOutput) -> None:
        super().postprocess(batch, output)
        if (asked := batch.commits.get("apd")) is not None:
            output.accepted[asked] = (_accept(batch, output) & batch.masked)[asked]


def _accept(batch: SampleBatch, output: SampleOutput) -> Flags:
    confidence = output.raw_confidence
    age = batch.per_block(lambda block: block.step / (block.steps - 1) if block.steps > 1 else 1.0)
    taken = batch.masked & np.isfinite(confidence) & (confidence >= _threshold(batch, age))
    delayed = _delayed_endings(batch, output)
    taken &= ~(delayed & (batch.count(batch.masked & ~delayed & ~taken) > 0))
    fills_quota = batch.rank(confidence, tier=np.where(taken, 0, 1 + delayed)) < batch.quota
    last_step = (age >= 1) & (batch.quota > 0)
    return taken | fills_quota | last_step


def _threshold(batch: SampleBatch, age: NDArray[np.float64]) -> NDArray[np.float32]:
    fallen = np.clip((age - PLATEAU) / (1 - PLATEAU), 0, 1)
    aggressiveness = batch.per_request(lambda params: params.apd_aggressiveness or 0.0)
    return ((0.5 + 0.2 * (1 + np.cos(np.pi * fallen))) * (1 - aggressiveness)).astype(np.float32)


def _delayed_endings(batch: SampleBatch, output: SampleOutput) -> Flags:
    """The candidates that propose a stop id, in requests with `delay_endings`."""
    delayed = np.zeros(len(batch), np.bool_)
    for stop_ids in {block.request.stop_ids for block in batch.blocks if block.request.params.delay_endings}:
        asked = [bool(b.request.params.delay_endings) and b.request.stop_ids == stop_ids for b in batch.blocks]
        delayed |= np.repeat(asked, batch.counts) & np.isin(output.tokens, list(stop_ids))
    return delayed & batch.masked
