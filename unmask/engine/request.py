"""The engine's side of a request: a parent as its caller sees it, and a child for each of its `n` answers."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Step
from unmask.decoders.constrained import Constrained
from unmask.decoders.prompt import Prompt
from unmask.engine.output.delta import Arrival, Delta
from unmask.engine.output.records import FinishReason, RequestOutput, Trajectory
from unmask.kernels.interface import Score
from unmask.sampler.grammar.matcher import GrammarError
from unmask.sampler.output import Scores
from unmask.scheduler.request import Request

logger = logging.getLogger(__name__)

MAX_STALLED_STEPS = 256  # in a row, that write nothing or only edit beside masks. Only a mixin can cause so many

# When `Engine.step` reports a request: at its end, whenever tokens settle, or at every step, with drafts.
OutputKind = Literal["final", "text", "drafts"]


@dataclass(slots=True)
class Progress:
    """What the answers of one request record together."""

    prompt_tokens: int
    scheduled_time: float | None = None  # of its first forward
    cached_tokens: int = 0  # of the prompt
    forwards: int = 0
    last_forward: int = -1  # the number of the last one counted
    prompt_scores: list[Scores] = field(default_factory=list)  # those that no delta has carried yet


class ChildRequest:
    """One answer. It advances its decoder, finds where the answer ends, and makes deltas. It knows no text."""

    def __init__(self, decoder: Decoder, request: Request, progress: Progress, report: OutputKind) -> None:
        self.decoder, self.request, self.progress = decoder, request, progress
        self.finish_reason: FinishReason | None = None  # once it is set, the decoder is never advanced again
        self.error: str | None = None
        # Given tokens whose log-probabilities are still wanted, and the position of the row that predicts each.
        self.tokens_to_score: Sequence[int] = decoder.to_score
        self.rows_to_score: Sequence[int] = decoder.plan.scored
        self.reports_each_step = report == "drafts" or decoder.request.params.logprobs is not None
        self.reports_new_tokens = report != "final"  # otherwise one delta, at the end, carries them all
        self.may_wait = False  # whether `StreamPacer` may hold its new tokens back
        self._wants_drafts = report == "drafts"
        constraint = decoder.request.constraint
        self._trajectory = Trajectory([], [], [], []) if decoder.request.params.return_trajectory else None
        self._stepper = Constrained(decoder, constraint) if constraint else decoder
        request.plan = decoder.plan
        self._length = self._reported = 0  # of the answer so far, and of the part that deltas have carried
        self._times: list[float] = []  # of the steps that settled the tokens in between
        self._stop_id: int | None = None
        self._stalled_steps = 0
        self._scores: dict[int, NDArray[np.float32]] = {}  # by position, until a delta carries the token

    def advance(self, step: Step, first: int, last: int, now: float) -> int:
        """Applies a step, in whose batch it has the blocks [first, last). Returns how many tokens the answer gains."""
        decoder, sampled = self.decoder, self.decoder.request
        sampled.draw_step += 1
        if self._trajectory:
            self._record_writes(self._trajectory, step, first, last)
        self._stepper.advance(step, first)
        sampled.forwards += 1
        self.request.plan = decoder.plan
        if decoder.settled > self._length:
            self._stalled_steps = 0
            return self._take_settled(now)
        if (step.writes[first] and not decoder.edits) or _makes_progress(step, first, last, bool(decoder.edits)):
            self._stalled_steps = 0
        else:
            self._stalled_steps += 1
            if self._stalled_steps > MAX_STALLED_STEPS:
                self.fail(f"a commit rule or a sampler mixin let {MAX_STALLED_STEPS} steps in a row write nothing new")
        return 0

    def fail(self, reason: str) -> None:
        self.finish_reason, self.error = "error", reason

    def fail_on(self, error: Exception) -> None:
        if isinstance(error, GrammarError):
            return self.fail(str(error))
        logger.error("The decoder of request %s failed", self.request.id, exc_info=error)
        self.fail(f"its decoder raised {error!r}")

    def add_given_scores(self, scores: list[Scores]) -> None:
        """Takes the log-probabilities of the first `tokens_to_score`. A likelihood's term ends with the last one."""
        self.progress.prompt_scores += scores
        self.tokens_to_score = self.tokens_to_score[len(scores) :]
        self.rows_to_score = self.rows_to_score[len(scores) :]
        if not self.tokens_to_score:
            self.request.reads_prefix_cache = True
            self.finish_reason = None if self.decoder.generated else "length"

    def keep_scores(self, step: Step, first: int, last: int) -> None:
        """Keeps the log-probabilities of the tokens that this step wrote, until those settle."""
        batch, decoder = step.output.batch, self.decoder
        for number in range(first, last):
            start, end = batch.starts[number : number + 2].tolist()
            writes, is_canvas = step.writes[number], batch.blocks[number].keeps_best
            verified = decoder.request.num_verified_tokens if is_canvas else 0
            for row, position in enumerate(batch.positions[start:end].tolist(), start):
                if position < verified and position in self._scores:  # The model may have left a token that is pinned.
                    if step.scores[row, Score.TOKEN] == decoder.tokens[position]:
                        self._scores[position] = step.scores[row]
                elif is_canvas or position in writes:
                    self._scores[position] = step.scores[row]
        decoder.move_with_tokens(self._scores)

    def delta(self) -> Delta | None:
        """All that has happened to the answer since its last delta, or None if nothing has that its caller wants."""
        decoder, start, end = self.decoder, self._reported, self._length
        if start == end and not (self.finish_reason or self._wants_drafts):
            return None
        self.may_wait = self.reports_new_tokens and not decoder.request.params.stop  # The first tokens never wait.
        delta, self._reported = self.bare_delta(), end
        delta.token_ids = decoder.of_output(decoder.tokens, start, end)
        delta.commit_steps = decoder.of_output(decoder.commit_steps, start, end)
        delta.times, self._times = self._times, []
        delta.output_fields, delta.thinking = decoder.output_fields(), decoder.new_thoughts()
        delta.trajectory = self._trajectory
        if self._scores:
            delta.scores = list(map(self._scores.pop, decoder.generated[start:end]))
        if self.progress.prompt_scores:
            delta.prompt_scores, self.progress.prompt_scores = self.progress.prompt_scores, []
        if self._wants_drafts and not self.finish_reason:
            delta.draft = decoder.draft()
            places = (bisect_left(decoder.generated, position) - decoder.settled for position in decoder.edits)
            delta.edits = [place for place in places if 0 <= place < len(delta.draft)]
        return delta

    def bare_delta(self) -> Delta:
        """A delta with the answer's counts and how it has ended, and no tokens."""
        progress, decoder = self.progress, self.decoder
        return Delta(
            self.request.id,
            self.finish_reason,
            self._stop_id,
            self.error,
            decoder.request.forwards,
            decoder.denoising_steps,
            self.request.preemptions,
            progress.forwards,
            progress.scheduled_time,
            progress.cached_tokens,
        )

    def _take_settled(self, now: float) -> int:
        """Adds the newly settled tokens to the answer, through the first stop id. Returns how many it added."""
        decoder, start, end = self.decoder, self._length, self.decoder.settled
        stop_ids = decoder.request.stop_ids
        if end == len(decoder.generated):
            self.finish_reason = "length"
        if stop_ids and not stop_ids.isdisjoint(ids := decoder.of_output(decoder.tokens, start, end)):
            thought_end = decoder.request.thought_end  # No stop applies to a thought that the decoder has laid out.
            for number, token in enumerate(ids, start):
                if token in stop_ids and thought_end is not None and decoder.generated[number] >= thought_end:
                    self.finish_reason, self._stop_id, end = "stop", token, number + 1
                    break
        if end > start:
            self._length = end
            self._times.append(now)
        return end - start

    def _record_writes(self, trajectory: Trajectory, step: Step, first: int, last: int) -> None:
        logprobs, starts = step.output.written_logprobs
        for writes in step.writes[first:last]:
            trajectory.positions += [position - self.decoder.generated[0] for position in writes]
            trajectory.token_ids += writes.values()
            trajectory.steps += [self.decoder.request.forwards] * len(writes)
        trajectory.logprobs += logprobs[starts[first] : starts[last]]


def _makes_progress(step: Step, first: int, last: int, edits: bool) -> bool:
    """Whether a step wrote anything. Edits count only once no mask is left, since only then are they limited."""
    if not edits:
        return any(step.writes[first:last])
    batch, own = step.output.batch, step.proposals(first, last)
    masks = set(batch.positions[own][batch.masked[own]].tolist())
    return not (masks and all(map(masks.isdisjoint, step.writes[first:last])))


class ParentRequest:
    """A request that is ready for `Engine.add`. Its `params` have the model's defaults filled in."""

    def __init__(
        self,
        id: str,
        prompt: Prompt,
        params: SamplingParams,
        answers: Sequence[tuple[Decoder, Request]],
        report: OutputKind = "final",
    ) -> None:
        self.id, self.prompt, self.params, self.report = id, prompt, params, report
        progress = Progress(len(prompt.token_ids))
        self.answers = [ChildRequest(decoder, request, progress, report) for decoder, request in answers]
        first = self.answers[0]
        thinks_in_blocks = first.decoder.request.thought_end != 0
        if params.stop or prompt.thought or thinks_in_blocks:  # The text has to be followed as it grows.
            for child in self.answers:
                child.reports_new_tokens = True
        if params.prompt_logprobs is not None and not first.tokens_to_score:
            first.tokens_to_score, first.rows_to_score = prompt.token_ids[1:], range(len(prompt.token_ids) - 1)
            first.request.reads_prefix_cache = not first.tokens_to_score  # Cached rows would not run.
        constraint = first.decoder.request.constraint
        self.arrival = Arrival(
            id,
            [child.request.id for child in self.answers],
            prompt.text,
            prompt.token_ids,
            params,
            streaming=report != "final",
            thought_tags=None if thinks_in_blocks else prompt.thought,
            call_tags=prompt.call_tags,
            is_valid=constraint.accepts if constraint else None,
        )


# Work of several rounds: it yields each round's requests, is sent their outputs in order, and returns its result.
Rounds = Generator[list[ParentRequest], list[RequestOutput], Any]
