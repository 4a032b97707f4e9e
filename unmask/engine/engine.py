"""The step loop, which docs/architecture.md explains: schedule, forward, propose, commit, advance and output."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.decoders.base import Step
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.delta import Delta
from unmask.engine.output.processor import OutputProcessor
from unmask.engine.output.records import EngineStats, FinishReason, RequestOutput
from unmask.engine.pacing import StreamPacer
from unmask.engine.request import ChildRequest, ParentRequest
from unmask.engine.weights import WeightControl
from unmask.engine.worker.runner import Begun
from unmask.engine.worker.start import kernels_for, new_scheduler, start_runner
from unmask.errors import ParameterError
from unmask.kernels.interface import Stat
from unmask.mixins import APDCommitMixin, EditWritesMixin
from unmask.models.defaults import check_special_ids
from unmask.models.loading.build import find_model
from unmask.models.registry import scheme_of, tokenizer_of
from unmask.sampler.batch import OpenBlock, SampleBatch, int32
from unmask.sampler.grammar.constraint import Constraint
from unmask.sampler.output import Proposals, SampleOutput
from unmask.sampler.processors.bad_words import BadWordsMixin
from unmask.sampler.sampler import Sampler
from unmask.scheduler.request import Request, ScheduledRequest

logger = logging.getLogger(__name__)

Share = tuple[ChildRequest, int, int]  # (answer, first, last): it owns batch.blocks[first:last], which may be empty

_NO_ROWS = np.zeros((0, len(Stat)), np.float32)
NO_STEP = Step(SampleOutput(SampleBatch([]), _NO_ROWS), [], _NO_ROWS, {}, {})  # of a forward that proposes nothing


@dataclass(slots=True)
class Forward:
    """A forward that has been launched, and whose results the host has not used yet."""

    number: int
    shares: list[Share] = field(default_factory=list)  # one for each answer that has rows in it
    sampling: tuple[SampleBatch, Proposals] | None = None  # None if no answer wants proposals from it


class Engine:
    """Runs a model's requests. One thread at a time may `add`, `abort` and `step`; any may use `input_processor`."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        folder = find_model(config)
        self.folder = folder.with_tokenizer(config.tokenizer, config.tokenizer_revision, config.chat_template)
        self.kernels = kernels_for(config, self.folder)
        self.scheme = scheme_of(self.folder, config.variant, config.adapter)
        self.tokenizer = tokenizer_of(self.folder)
        defaults = RequestDefaults(config.request_defaults(), self.scheme)  # refused before any weight is loaded
        with self._on_device():
            self.runner = start_runner(config, self.folder, self.kernels, self.scheme.mask_id)
        self.model = self.runner.model
        check_special_ids(self.scheme, self.folder, self.model.vocab_size)
        self.scheduler = new_scheduler(config, self.runner)
        self.pool = self.scheduler.pool
        mixins = [*config.sampler_mixins, BadWordsMixin, EditWritesMixin, APDCommitMixin]
        self.sampler = Sampler(mixins, self.model.vocab_size)
        self.input_processor = InputProcessor(config, self.folder, self.tokenizer, self.runner, defaults)
        self.output_processor = OutputProcessor(self.tokenizer)
        self.requests: dict[str, ParentRequest] = {}  # those in progress
        self.weights = WeightControl(self.runner, self.pool, self.requests)
        self.pacer = StreamPacer()
        # Whether a step launches the next forward before it makes its outputs. A CPU runs the two in turn anyway.
        self.overlap = self.kernels.device.type == "cuda"
        self._children: dict[str, ChildRequest] = {}  # the answers of `requests`. A first one has its request's id
        self._constraints: dict[Request, Constraint] = {}  # of the unfinished answers that have a grammar
        self._in_flight: Forward | None = None
        self._news: list[Share] = []  # the answers that have something to report in this step
        self._totals: Counter[str] = Counter()
        logger.info("%s", self.describe())

    @property
    def has_work(self) -> bool:
        return bool(self.requests)

    @property
    def failure(self) -> str | None:
        """Why no step can run any more, if so. Any thread may ask."""
        return self.runner.failure

    def add(self, parent: ParentRequest, caller: Hashable = None) -> None:
        """Queues a request from `input_processor.prepare`. It joins the batch at a later step.

        Requests with the same `caller` run in order, and callers take turns. By default each is its own caller.
        """
        self.weights.check_ready()
        if any(child.request.id in self._children for child in parent.answers):
            raise ParameterError("request_id", f"a request with the id {parent.id!r} is already in progress")
        self.requests[parent.id] = parent
        self.output_processor.add(parent.arrival, self.weights.version)
        caller = object() if caller is None else caller
        for child in parent.answers:
            self._children[child.request.id], child.decoder.request.sequence = child, child.request
            self.scheduler.add(child.request, caller)
            if constraint := child.decoder.request.constraint:
                self._constraints[child.request] = constraint

    def abort(self, request_id: str) -> RequestOutput | None:
        """Ends a request, frees its pages at once, and returns its last output. None if it has already ended."""
        if (parent := self.requests.get(request_id)) is None:
            return None
        for child in parent.answers:
            self._release(child)
        # Ctrl-C can interrupt a step before it has reported its news.
        self._news = [share for share in self._news if share[0] not in parent.answers]
        outputs, _ = self.output_processor.process(self._deltas([(child, 0, 0) for child in parent.answers], NO_STEP))
        self._finish(outputs)
        if not outputs:  # Ctrl-C came just after its last output was made.
            self._forget(parent, ["abort"] * len(parent.answers))
        return outputs[0] if outputs else None

    def step(self) -> list[RequestOutput]:
        """Finishes one forward. Returns the requests that ended, and the streaming ones that have news."""
        with torch.inference_mode(), self._on_device():
            self._in_flight = self._still_wanted(self._in_flight) or self._launch()  # schedule, forward, propose
            committed = self._commit(self._in_flight)  # the one wait for the device
            forward, self._in_flight = self._in_flight, None
            self._advance(forward, committed)
            if self.overlap:  # The device runs the next forward while the host makes this one's outputs.
                self._in_flight = self._launch()
        outputs, stopped = self.output_processor.process(self._deltas(self._take_news(), committed))
        self._finish(outputs, stopped)
        return outputs

    def reset_prefix_cache(self) -> None:
        """Forgets the cached pages that no request holds."""
        self.pool.forget()

    def stats(self) -> EngineStats:
        totals = self._totals
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            num_pages=self.pool.num_pages,
            held_pages=self.pool.num_pages - self.pool.available,
            kv_cache_usage=self.pool.usage,
            forwards=totals["forwards"],
            rows=totals["rows"],
            proposing_forwards=totals["proposing_forwards"],
            generated_tokens=totals["settled_tokens"] - self.output_processor.dropped_tokens,
            prompt_tokens=totals["prompt_tokens"],
            cached_prompt_tokens=totals["cached_prompt_tokens"],
            preemptions=self.scheduler.preemptions,
        )

    def describe(self) -> str:
        kernels, slots = self.kernels, self.pool.slots
        dtype = str(kernels.dtype).removeprefix("torch.") + " with quantized activations" * kernels.quantize_activations
        return f"{self.config.model} on {kernels.device}: {kernels.name} backend, {dtype}, KV for {slots:,} tokens"

    def close(self, failed: bool = False) -> None:
        """Ends any unfinished requests and the other tensor-parallel ranks, and frees the weights and the pages."""
        for parent in list(self.requests.values()):
            if failed:  # The scheduler may be broken, so only the mixins are told.
                self._forget(parent, ["error"] * len(parent.answers))
            else:
                self.abort(parent.id)
        device_answers = not (failed or self.failure)
        self.runner.close()
        if device_answers:
            self.weights.close()

    def _launch(self) -> Forward:
        """Schedules rows, and queues their forward and the vocabulary head on the device."""
        scheduled = self.scheduler.schedule()
        faults = self.runner.embed_images(scheduled)
        for child_id, reason in faults.items():
            self._children[child_id].fail(reason)
            self._release_and_report(self._children[child_id])
        if faults or not scheduled:  # After a fault, the next step schedules the other requests again.
            return Forward(-1)  # one with no rows
        return self._propose(scheduled, self.runner.forward(scheduled))

    def _propose(self, scheduled: list[ScheduledRequest], begun: Begun) -> Forward:
        """Gathers the open blocks, finishes the forward for the rows that predict them, and has the head propose."""
        forward, children = Forward(self._totals["forwards"]), self._children
        blocks: list[OpenBlock] = []
        offsets: list[int] = []  # for each block: its position p is predicted by row offset + p of the forward
        scoring: dict[ChildRequest, list[int]] = {}  # the rows that predict given tokens
        with_gaps, total = [], 0
        sitting_out = self._make_masks(scheduled) if self._constraints else ()
        for rows in scheduled:
            request, plan, offset = rows.request, rows.plan, total - rows.start
            total += rows.count
            if request.follows or request in sitting_out:  # The unconditional half of a guided pair proposes nothing.
                continue
            child, first = children[request.id], len(blocks)
            if not rows.repeated:  # If the same rows ran in the last step, there is nothing new to record.
                self._record_launch(child, rows)
                if child.rows_to_score:
                    reached = child.rows_to_score[: bisect_left(child.rows_to_score, rows.end)]
                    scoring[child] = [offset + position for position in reached]
            if rows.whole:  # and not a chunk of a long prompt
                for block in plan.blocks:
                    blocks.append(block)
                    offsets.append(offset - plan.shift)
                if plan.rows:
                    with_gaps.append((first, len(blocks), total - rows.count, plan))
            forward.shares.append((child, first, len(blocks)))
        self._totals.update(forwards=1, rows=total)
        batch, predicting = SampleBatch(blocks) if blocks else None, np.zeros(0, np.int64)
        if batch is not None:
            predicting = batch.positions + int32(offsets).repeat(batch.counts)
            for first, last, first_row, plan in with_gaps:  # No one offset fits a window that has left rows out.
                own = slice(batch.starts[first], batch.starts[last])
                predicting[own] = first_row + np.searchsorted(plan.rows, batch.positions[own] - plan.shift)
        scored = [row for rows in scoring.values() for row in rows]
        hidden = self.runner.finish(begun, scheduled, np.append(predicting, scored) if scored else predicting)
        if scored:
            self._score(scoring, scored, hidden)
        if batch is not None:
            forward.sampling = batch, self.runner.head.propose(hidden, predicting, batch)
        return forward

    def _score(self, scoring: dict[ChildRequest, list[int]], scored: list[int], hidden: Tensor) -> None:
        """Gives answers the log-probabilities of their next `tokens_to_score`. Those that want nothing else end."""
        tokens = [token for child, rows in scoring.items() for token in child.tokens_to_score[: len(rows)]]
        tops = [child.decoder.request.params.prompt_logprobs or 0 for child, rows in scoring.items() for _ in rows]
        scores = iter(self.runner.head.score(hidden, scored, tokens, tops))
        for child, rows in scoring.items():
            child.add_given_scores(list(islice(scores, len(rows))))
            if child.finish_reason:
                self._release_and_report(child)

    def _make_masks(self, scheduled: list[ScheduledRequest]) -> set[Request]:
        """Has the grammars make their masks. Returns the requests that there is no time for, whose rows run again."""
        running = (rows.request for rows in scheduled if rows.whole and rows.plan.blocks)
        own = {request: self._constraints[request] for request in running if request in self._constraints}
        is_alone = len({rows.request.caller for rows in scheduled}) == 1
        ready = self.runner.head.grammar_mask.prepare([(request.caller, own[request]) for request in own], is_alone)
        return {request for request, constraint in own.items() if constraint not in ready}

    def _commit(self, forward: Forward) -> Step:
        """Waits for the proposals, and lets the commit rules and mixins decide which of them are written."""
        if not forward.sampling:
            return NO_STEP
        batch, proposals = forward.sampling
        stats, scores = proposals.to_host()
        self.runner.check()
        output, faults = self.sampler.commit(batch, stats[: len(batch)])
        return Step(output, output.writes(), scores, faults | proposals.faults, proposals.spare_tokens(stats))

    def _advance(self, forward: Forward, step: Step) -> None:
        """Gives each decoder its writes, so that it plans its next step, and releases the answers that end."""
        now, number, faults = time.perf_counter(), forward.number, step.faults
        proposing = settled = 0
        for share in forward.shares:
            child, first, last = share
            if child.finish_reason:  # It has ended since the launch.
                continue
            if (progress := child.progress).last_forward != number:
                progress.forwards, progress.last_forward = progress.forwards + 1, number
            if first == last:
                continue
            proposing, gained = proposing + 1, 0
            try:
                if faults and child.request.id in faults:
                    child.fail(faults[child.request.id])
                else:
                    gained = child.advance(step, first, last, now)
                    settled += gained
            except Exception as error:  # noqa: BLE001 - one request's fault must not take the others down
                child.fail_on(error)
            if child.finish_reason:
                self._release(child)
            if child.finish_reason or child.reports_each_step:
                self._news.append(share)
            elif gained and child.may_wait:
                self.pacer.hold(child)
            elif gained and child.reports_new_tokens:
                self._news.append(share)
        self._totals["proposing_forwards"] += proposing
        self._totals["settled_tokens"] += settled

    def _take_news(self) -> list[Share]:
        """The answers to report in this step."""
        news, self._news = self._news, []
        return news + [(child, 0, 0) for child in self.pacer.due()]

    def _deltas(self, news: list[Share], step: Step) -> list[Delta]:
        """Copies what is new in each of these answers out of its decoder."""
        deltas = []
        for child, first, last in news:
            try:
                if child.decoder.request.params.logprobs is not None and first < last and not child.error:
                    child.keep_scores(step, first, last)
                delta = child.delta()
            except Exception as error:  # noqa: BLE001 - as in `_advance`
                child.fail_on(error)
                self._release(child)
                delta = child.bare_delta()
            if delta:
                deltas.append(delta)
        return deltas

    def _finish(self, outputs: list[RequestOutput], stopped: Iterable[str] = ()) -> None:
        """Releases the answers that the output stage has ended, and forgets the requests that are finished."""
        for child_id in stopped:
            self._release(self._children[child_id])
        for output in outputs:
            if output.finished:
                parent = self.requests[output.request_id]
                for child in parent.answers:
                    self._release(child)
                self._forget(parent, [answer.finish_reason or "abort" for answer in output.outputs])

    def _release(self, child: ChildRequest) -> None:
        """Takes an answer out of the scheduler and frees its pages. Its rows in a forward in flight are ignored."""
        self.scheduler.remove(child.request)
        self.pacer.drop(child)
        if constraint := self._constraints.pop(child.request, None):
            constraint.release()
        child.finish_reason = child.finish_reason or "abort"

    def _release_and_report(self, child: ChildRequest) -> None:
        self._release(child)
        self._news.append((child, 0, 0))

    def _forget(self, parent: ParentRequest, reasons: list[FinishReason]) -> None:
        """Drops a request that has ended, and tells the mixins how each of its answers did."""
        for child in parent.answers:
            self._children.pop(child.request.id, None)
            child.decoder.request.sequence = None  # That was a cycle, which only the garbage collector would free.
        del self.requests[parent.id]  # after the rest, so that `abort` still finds it after Ctrl-C
        for child, reason in zip(parent.answers, reasons, strict=True):
            self.sampler.finish(child.decoder.request, reason)

    def _record_launch(self, child: ChildRequest, rows: ScheduledRequest) -> None:
        """Tells the scheduler which KV the rows will leave, and counts the prompt at a request's first forward."""
        self.scheduler.complete(rows)
        if (progress := child.progress).scheduled_time is None:
            progress.scheduled_time = time.perf_counter()
            progress.cached_tokens = min(child.request.cached_tokens or 0, progress.prompt_tokens)
            self._totals.update(prompt_tokens=progress.prompt_tokens, cached_prompt_tokens=progress.cached_tokens)

    def _still_wanted(self, forward: Forward | None) -> Forward | None:
        """The forward in flight, unless all its answers have ended since the launch."""
        if forward is None or not all(child.finish_reason for child, _, _ in forward.shares):
            return forward
        if forward.sampling:
            forward.sampling[1].to_host()  # The device must have read its inputs before the next ones replace them.
        return None

    def _on_device(self) -> AbstractContextManager[object]:
        """Makes the engine's GPU the calling thread's current one, which Triton and CUDA graphs use."""
        return torch.cuda.device(self.kernels.device) if self.kernels.device.type == "cuda" else nullcontext()
