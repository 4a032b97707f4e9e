"""A request as its caller sees it, and the child request that generates each of its n answers."""

import logging
from bisect import bisect_left
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Step
from unmask.decoders.prompt import Prompt
from unmask.engine.output.delta import Delta
from unmask.engine.output.records import FinishReason, RequestMetrics, RequestOutput
from unmask.kernels.interface import Score
from unmask.sampler.grammar.compiler import GrammarError
from unmask.sampler.output import Scores
from unmask.scheduler.request import Request

logger = logging.getLogger(__name__)

MAX_IDLE_STEPS = 256  # steps in a row that write nothing, or only edit beside masks; only a mixin can cause them

# When `Engine.step` reports a request: at its end, whenever tokens settle, or at every step, with drafts.
OutputKind = Literal["final", "text", "drafts"]


@dataclass(slots=True, eq=False)
class ChildRequest:
    """The engine's side of one answer. It knows tokens, and leaves text to the output processor."""

    index: int
    decoder: Decoder
    request: Request
    wants_drafts: bool
    finish_reason: FinishReason | None = None  # once it is set, the child is never advanced again
    error: str | None = None
    _stop_id: int | None = None
    _settled: int = 0  # how many of the decoder's settled tokens have been checked for a stop
    _new_ids: list[int] = field(default_factory=list)  # those that no delta has carried yet
    _emitted: int = 0
    _idle_steps: int = 0
    _scores: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # by position, until the token settles

    def advance(self, step: Step, first: int) -> None:
        """Applies a step, and checks for a stop id and the length limit."""
        decoder = self.decoder
        decoder.advance(step, first)
        decoder.request.forwards += 1
        if (start := self._settled) == decoder.settled:
            return
        self._settled = decoder.settled
        self._new_ids = ids = decoder.settled_tokens(start)
        if not (stop_ids := decoder.request.stop_ids).isdisjoint(ids):
            for index in range(max(decoder.thought_tokens - start, 0), len(ids)):
                if ids[index] in stop_ids:
                    self.finish_reason, self._stop_id, self._new_ids = "stop", ids[index], ids[:index]
                    return
        if decoder.settled == len(decoder.generated):
            self.finish_reason = "length"

    def fail(self, reason: str) -> None:
        self.finish_reason, self.error = "error", reason

    def fail_on(self, error: Exception) -> None:
        if isinstance(error, GrammarError):
            return self.fail(str(error))
        logger.error("The decoder of request %s failed", self.request.id, exc_info=error)
        self.fail(f"its decoder raised {error!r}")

    def delta(self, step: Step, first: int, last: int, scores: NDArray[np.float32]) -> Delta | None:
        """What the step, in whose batch this child had blocks [first, last), adds to the answer, if anything."""
        decoder, ids = self.decoder, self._new_ids
        busy = _fills_a_mask_if_any(step, first, last) if decoder.edits else any(step.writes[first:last])
        self._idle_steps = 0 if busy else self._idle_steps + 1
        if self._idle_steps > MAX_IDLE_STEPS and not (ids or self.finish_reason):
            self.fail(f"a sampler mixin let {MAX_IDLE_STEPS} steps in a row write nothing new")
        if scored := decoder.request.params.logprobs is not None:
            self._keep_scores(step, first, last, scores)
        if not (ids or self.finish_reason or self.wants_drafts):
            return None
        positions = decoder.generated[self._emitted : self._emitted + len(ids)]
        self._emitted, self._new_ids = self._emitted + len(ids), []
        steps = list(map(decoder.commit_steps.pop, positions))
        delta = Delta(self.request.id, ids, steps, self.finish_reason, self._stop_id, self.error)
        if scored:
            delta.scores = list(map(self._scores.pop, positions))
        if self.wants_drafts and not self.finish_reason:
            delta.draft = decoder.draft()
            places = (bisect_left(decoder.generated, position) - decoder.settled for position in decoder.edits)
            delta.edits = [place for place in places if 0 <= place < len(delta.draft)]
        return delta

    def failure(self) -> Delta:
        """The last delta of a child that has failed."""
        return Delta(self.request.id, [], [], "error", error=self.error)

    def _keep_scores(self, step: Step, first: int, last: int, scores: NDArray[np.float32]) -> None:
        """Each token keeps the log-probabilities of the step that wrote it."""
        batch = step.output.batch
        for number in range(first, last):
            start, end = batch.starts[number : number + 2].tolist()
            writes, keeps_all = step.writes[number], batch.blocks[number].keeps_best
            proposals = enumerate(batch.positions[start:end].tolist(), start)
            kept = {position: proposal for proposal, position in proposals if keeps_all or position in writes}
            if keeps_all and (constraint := self.decoder.constraint):  # the model may since have left a pinned token
                tokens, pinned = (
                    self.decoder.tokens,
                    {at for at in kept if at < constraint.frontier} & self._scores.keys(),
                )
                kept = {
                    at: row for at, row in kept.items() if at not in pinned or scores[row, Score.TOKEN] == tokens[at]
                }
            for position, proposal in kept.items():
                self._scores[position] = scores[proposal]
        self._scores |= {position: self._scores[source] for position, source in self.decoder.moved.items()}


def _fills_a_mask_if_any(step: Step, first: int, last: int) -> bool:
    """Edits alone are progress only once no mask is left, since only then does `max_edit_steps` count them."""
    batch = step.output.batch
    own = slice(batch.starts[first], batch.starts[last])
    masks = set(batch.positions[own][batch.masked[own]].tolist())
    return not (masks and all(map(masks.isdisjoint, step.writes[first:last])))


@dataclass(slots=True, eq=False)
class ParentRequest:
    id: str
    prompt: Prompt
    params: SamplingParams  # with the model's defaults filled in
    answers: list[ChildRequest]
    report: OutputKind
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    last_forward: int = -1  # the number of the last forward that `metrics` counts
    num_scored_tokens: int = 1  # of the prompt; nothing predicts the first
    prompt_scores: list[Scores] = field(default_factory=list)  # those that no output holds yet

    @property
    def cached_tokens(self) -> int:
        return min(self.answers[0].request.cached_tokens or 0, len(self.prompt.token_ids))


# Work of several rounds: it yields each round's requests, is sent their outputs in order, and returns its result.
Rounds = Generator[list[ParentRequest], list[RequestOutput], Any]
