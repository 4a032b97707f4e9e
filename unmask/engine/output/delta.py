"""What the engine tells the output processor after a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unmask.engine.output.records import FinishReason


@dataclass(slots=True)
class Delta:
    """All that is new in one answer."""

    id: str  # of the child request
    token_ids: list[int]  # newly settled, and cut before any stop id
    commit_steps: list[int]
    finish_reason: FinishReason | None = None
    stop_id: int | None = None
    error: str | None = None
    scores: Sequence[NDArray[np.float32]] = ()  # if asked for: per token, the head's row of log-probabilities
    draft: Sequence[int | None] = ()  # if asked for: the tokens after the settled ones, with None for a mask
    edits: Sequence[int] = ()  # the indices in `draft` of the tokens that this step replaced
