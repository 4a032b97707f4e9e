"""The step loop: schedule, forward, propose, commit, advance, and then the outputs."""

import logging
import time
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.config.engine import EngineConfig
from unmask.decoders.base import Step
from unmask.decoders.likelihood import Likelihood
from unmask.engine.inputs.defaults import RequestDefaults
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.delta import Delta
from unmask.engine.output.processor import OutputProcessor
from unmask.engine.output.records import EngineStats, RequestOutput
from unmask.engine.request import ChildRequest, ParentRequest
from unmask.engine.scoring import score
from unmask.engine.worker.backend import kernels_for
from unmask.engine.worker.start import new_scheduler, start_runner
from unmask.errors import ParameterError
from unmask.mixins import APDCommitMixin, EditWritesMixin
from unmask.mixins.bad_words import BadWordsMixin
from unmask.models.defaults import check_special_ids
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import scheme_of, tokenizer_of
from unmask.sampler.batch import OpenBlock, SampleBatch
from unmask.sampler.output import Proposals
from unmask.sampler.sampler import Sampler
from unmask.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)

Proposing = list[tuple[ChildRequest, int, int]]  # children, each with its blocks [first, last) of a batch


@dataclass(slots=True)
class Forward:
    """A forward that has been launched. It holds its children themselves, since their ids may be used again."""

    number: int
    children: list[tuple[ParentRequest, ChildRequest]] = field(default_factory=list)  # all that have rows in it
    proposing: Proposing = field(default_factory=list)
    sampling: tuple[SampleBatch, Proposals] | None = None  # None if it has only prefill chunks


class Engine:
    """One thread at a time may call `add`, `abort` and `step`. `input_processor` prepares requests, on any thread."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        folder = replace(ModelFolder.find(config.model, config.revision), dummy=config.load_format == "dummy")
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
        self.input_processor = InputProcessor(self.scheme, self.tokenizer, self.runner, config, defaults)
        self.output_processor = OutputProcessor(self.tokenizer, self.scheduler.remove)
        # Whether a step launches the next forward before it makes its outputs. A CPU runs the two in turn anyway.
        self.overlap = self.kernels.device.type == "cuda"
        self._in_flight: Forward | None = None
        self._totals: Counter[str] = Counter()
        logger.info("%s", self.describe())

    @property
    def has_work(self) -> bool:
        return bool(self.output_processor.requests)

    @property
    def failure(self) -> str | None:
        """Why no step can run any more, if so. Any thread may ask."""
        return self.runner.failure

    def add(self, parent: ParentRequest, caller: Hashable = None) -> None:
        """Queues a request from `input_processor.prepare`. It joins the batch at a later step.

        Requests with the same `caller` run in order, and callers take turns. By default each is its own caller.
        """
        if any(child.request.id in self.output_processor.requests for child in parent.answers):
            raise ParameterError("request_id", f"a request with the id {parent.id!r} is already in progress")
        parent.metrics.arrival_time = time.perf_counter()
        self.output_processor.add(parent)
        caller = object() if caller is None else caller
        for child in parent.answers:
            self.scheduler.add(child.request, caller)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Ends a request and frees its pages at once. None if it has already ended."""
        return self.output_processor.abort(request_id)

    def step(self) -> list[RequestOutput]:
        """Finishes one forward. Returns the requests that ended, and the streaming ones that have news."""
        failures: list[Delta] = []
        with torch.inference_mode(), self._on_device():
            forward = self._still_wanted(self._in_flight) or self._propose(*self._launch(failures))
            self._in_flight = forward if forward.sampling else None
            proposing = self._count(forward)
            if forward.sampling:
                batch, proposals = forward.sampling
                stats, scores = proposals.to_host()
                self._in_flight = None  # Ctrl-C during the wait leaves it to the next step
                self.runner.check()
                # From here to the next launch the device is idle, so only what that forward needs is done.
                output, faults = self.sampler.commit(batch, stats)
                step, scores = Step(output, output.writes()), scores.copy()  # the next forward may reuse the buffer
                later = self._advance(proposing, step, faults | proposals.faults, may_wait=self.overlap)
            if self.overlap:
                launched = self._launch(failures)
                if forward.sampling:
                    self._advance(later, step, {})
                self._in_flight = self._propose(*launched)
        deltas = self._deltas(proposing, step, scores) if forward.sampling else []
        return self.output_processor.process(deltas + failures)

    def score(self, likelihoods: list[Likelihood], samples: int) -> list[float]:
        """Evaluates those from `input_processor.likelihood`. No request may be in progress."""
        with torch.inference_mode(), self._on_device():
            self._in_flight = self._still_wanted(self._in_flight)
            return score(likelihoods, samples, self.input_processor, self.scheduler, self.runner)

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
            generated_tokens=self.output_processor.generated_tokens,
            prompt_tokens=totals["prompt_tokens"],
            cached_prompt_tokens=totals["cached_prompt_tokens"],
            preemptions=self.scheduler.preemptions,
        )

    def describe(self) -> str:
        kernels, slots = self.kernels, self.pool.slots
        dtype = str(kernels.dtype).removeprefix("torch.") + " with quantized activations" * kernels.quantize_activations
        return f"{self.config.model} on {kernels.device}: {kernels.name} backend, {dtype}, KV for {slots:,} tokens"

    def close(self) -> None:
        """Ends the other tensor-parallel ranks now, rather than with the process."""
        self.runner.close()

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs use the calling thread's current GPU."""
        return torch.cuda.device(self.kernels.device) if self.kernels.device.type == "cuda" else nullcontext()

    def _still_wanted(self, forward: Forward | None) -> Forward | None:
        """None if all of the forward's requests have ended since its launch."""
        if forward is None or not all(child.finish_reason for _, child in forward.children):
            return forward
        if forward.sampling:
            forward.sampling[1].to_host()  # the device must have read its inputs before the next ones replace them
        return None

    def _launch(self, failures: list[Delta]) -> tuple[list[ScheduledRequest], Tensor | None]:
        """Starts a forward, if there is work. Adds the requests that cannot run to `failures`."""
        if not (scheduled := self.scheduler.schedule()):
            return [], None
        if faults := self.runner.embed_images(scheduled):
            for child_id, reason in faults.items():
                _, child = self.output_processor.requests[child_id]
                self.scheduler.remove(child.request)
                child.fail(reason)
                failures.append(child.failure())
            return [], None  # the other requests are scheduled again by the next step
        return scheduled, self.runner.forward(scheduled)

    def _propose(self, scheduled: list[ScheduledRequest], hidden: Tensor | None) -> Forward:
        """Queues the vocabulary head behind the forward."""
        forward, requests = Forward(self._totals["forwards"]), self.output_processor.requests
        if hidden is None:
            return forward
        blocks: list[OpenBlock] = []
        offsets, rows = [], 0
        for entry in scheduled:
            origin = rows - entry.start  # position p of this request is row origin + p
            rows += entry.end - entry.start
            if entry.request.follows:
                continue
            state, child = requests[entry.request.id]
            parent = state.parent
            if child.finish_reason:  # its decoder failed after the launch
                continue
            forward.children.append((parent, child))
            self.scheduler.complete(entry)
            if parent.metrics.first_scheduled_time is None:
                parent.metrics.first_scheduled_time = time.perf_counter()
                self._totals["prompt_tokens"] += len(parent.prompt.token_ids)
                self._totals["cached_prompt_tokens"] += parent.cached_tokens
            if not entry.request.reads_prefix_cache:
                self._score_prompt(parent, entry, origin, hidden)
            if entry.whole and child.decoder.blocks:
                first = len(blocks)
                blocks += child.decoder.blocks
                offsets += [origin - child.decoder.request.shift] * (len(blocks) - first)
                forward.proposing.append((child, first, len(blocks)))
            elif entry.whole:
                child.decoder.stored()
        self._totals.update(forwards=1, rows=rows)
        if blocks:
            batch = SampleBatch(blocks)
            predicting = batch.positions + np.repeat(offsets, batch.counts)
            forward.sampling = batch, self.runner.head.propose(hidden, predicting, batch)
        return forward

    def _score_prompt(self, parent: ParentRequest, entry: ScheduledRequest, origin: int, hidden: Tensor) -> None:
        """Takes the log-probabilities of the prompt tokens that these rows predict."""
        start, prompt = parent.num_scored_tokens, parent.prompt.token_ids
        if tokens := prompt[start : entry.end + 1]:
            rows = origin + start - 1 + np.arange(len(tokens))
            parent.prompt_scores += self.runner.head.score(hidden, rows, tokens, parent.params.prompt_logprobs or 0)
            parent.num_scored_tokens += len(tokens)
        entry.request.reads_prefix_cache = parent.num_scored_tokens == len(prompt)

    def _count(self, forward: Forward) -> Proposing:
        """Counts the forward for the requests that have not ended since its launch, and returns those that propose."""
        for parent, child in forward.children:
            if not child.finish_reason and parent.last_forward != forward.number:
                parent.metrics.forwards += 1
                parent.last_forward = forward.number
        return [entry for entry in forward.proposing if not entry[0].finish_reason]

    def _advance(self, proposing: Proposing, step: Step, faults: dict[str, str], may_wait: bool = False) -> Proposing:
        """With `may_wait`, it leaves out and returns those that the next forward does not need advanced."""
        later = []
        for entry in proposing:
            child, first, _ = entry
            try:
                if faults and child.request.id in faults:
                    child.fail(faults[child.request.id])
                elif may_wait and child.decoder.write_ahead(step, first):
                    later.append(entry)
                else:
                    child.advance(step, first)
            except Exception as error:  # noqa: BLE001 - one request's fault must not take the others down
                child.fail_on(error)
            if child.finish_reason:
                self.scheduler.remove(child.request)
        return later

    def _deltas(self, proposing: Proposing, step: Step, scores: NDArray[np.float32]) -> list[Delta]:
        self._totals["proposing_forwards"] += len(proposing)
        deltas = []
        for child, first, last in proposing:
            try:
                delta = child.delta(step, first, last, scores)
            except Exception as error:  # noqa: BLE001 - as in `_advance`
                child.fail_on(error)
                delta = child.failure()
            if delta:
                deltas.append(delta)
                if delta.error:
                    self.scheduler.remove(child.request)
        return deltas
