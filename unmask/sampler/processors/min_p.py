"""Min-p, which keeps the tokens that are at least some share as likely as the best."""

import numpy as np
from torch import Tensor

from unmask.sampler.batch import SampleBatch, SampleRequest
from unmask.sampler.processors.base import ChunkProcessor, Filter, RequestRows, UserRows


class MinP(Filter):
    """It handles all of a step's requests at once, so it overrides `plan` in place of `count_kept`."""

    def start(self, request: SampleRequest) -> float | None:
        return request.params.min_p or None

    def plan(self, batch: SampleBatch, users: list[RequestRows], faults: dict[str, str]) -> ChunkProcessor:
        rows, top_k = UserRows(self.context, users), self.context.top_k
        temperature = batch.per_block(lambda block: block.temperature)[rows.proposals]
        share = batch.per_request(lambda params: params.min_p, np.float64)[rows.proposals]
        gaps = self.context.stage((temperature * np.log(share)).clip(min=-1e38).astype(np.float32)[:, None])

        def narrow(logits: Tensor, chunk: slice) -> None:
            if (here := rows.within(chunk)) and temperature[here.part].any():
                own = logits.index_select(0, here.rows)
                kept = own.ge_(own.amax(dim=1, keepdim=True) + gaps[here.part]).sum(dim=1)
                top_k.index_copy_(0, here.rows, kept.minimum(top_k[here.rows]))

        return narrow
