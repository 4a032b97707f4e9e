"""All that the engine tells the output processor: each request's arrival, and then deltas of its answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import SamplingParams
from unmask.config.tags import Thinking, ThoughtTags
from unmask.engine.output.records import FinishReason, Trajectory
from unmask.sampler.output import Scores


@dataclass(frozen=True, slots=True)
class Arrival:
    id: str
    answer_ids: list[str]
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    streaming: bool
    thought_tags: ThoughtTags | None  # set if a leading thought is to be found in the text, and returned apart
    call_tags: tuple[str, ...]  # special tokens that the text keeps
    is_valid: Callable[[str], bool] | None  # under a grammar: whether a text is a whole answer


@dataclass(slots=True)
class Delta:
    """One answer's counts as they are now, and all that is new in it since its last delta."""

    id: str
    finish_reason: FinishReason | None = None
    stop_id: int | None = None
    error: str | None = None
    forwards: int = 0
    denoising_steps: int = 0
    preemptions: int = 0
    # These three are of the whole request.
    request_forwards: int = 0
    scheduled_time: float | None = None
    cached_tokens: int = 0

    token_ids: Sequence[int] = ()  # newly settled, and cut after any stop id
    commit_steps: Sequence[int] = ()
    times: Sequence[float] = ()  # of the steps that settled them
    output_fields: Mapping[str, Any] | None = None  # those of `CompletionOutput` that only its kind of decoder has
    thinking: Thinking | None = None
    # The rest is there only if the request asks for it.
    scores: Sequence[NDArray[np.float32]] = ()  # for each token, the head's row of log-probabilities
    trajectory: Trajectory | None = None  # all of it so far. The engine goes on adding to it
    prompt_scores: Sequence[Scores] = ()
    draft: Sequence[int | None] = ()  # the tokens after the settled ones, with None for a mask
    edits: Sequence[int] = ()  # the indices in `draft` of the tokens that this step replaced
