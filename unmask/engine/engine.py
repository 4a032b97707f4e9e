"""The step loop: schedule, forward, propose, commit, advance."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.decoders.base import Step
from unmask.engine.config import EngineConfig
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.output.answer import Answer, logprobs_of
from unmask.engine.output.records import EngineStats, RequestOutput
from unmask.engine.parent_request import ParentRequest
from unmask.engine.worker.start import new_scheduler, start_runner
from unmask.errors import ModelError, ParameterError
from unmask.kernels.select import select_kernels
from unmask.mixins import APDCommitMixin, EditWritesMixin
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import scheme_of
from unmask.sampler.batch import SampleBatch
from unmask.sampler.head import read_scores
from unmask.sampler.sampler import Sampler
from unmask.scheduler.request import ScheduledRequest

logger = logging.getLogger(__name__)


class Engine:
    """One thread at a time may call `add`, `abort` and `step`. `input_processor` prepares requests, on any thread."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.kernels = select_kernels(config.device, config.dtype, config.backend)
        self.folder = ModelFolder.find(config.model, config.revision)
        self.scheme = scheme_of(self.folder, config.variant)
        self.tokenizer = self.folder.tokenizer
        with self._on_device():
            self.runner = start_runner(config, self.folder, self.kernels, self.scheme.mask_id)
        self.model = self.runner.model
        if self.scheme.mask_id >= self.model.vocab_size:
            raise ModelError(f"the mask id {self.scheme.mask_id} is outside the vocabulary of {config.model}")
        self.scheduler = new_scheduler(config, self.runner)
        self.pool = self.scheduler.pool
        self.sampler = Sampler([*config.sampler_mixins, EditWritesMixin, APDCommitMixin], self.model.vocab_size)
        self.input_processor = InputProcessor(self.scheme, self.tokenizer, self.runner, bool(config.sampler_mixins))
        self._answers: dict[str, tuple[ParentRequest, Answer]] = {}  # by answer id, until the whole request ends
        self._totals: Counter[str] = Counter()
        logger.info("%s", self.describe())

    @property
    def has_work(self) -> bool:
        return bool(self._answers)

    @property
    def intake(self) -> InputProcessor:
        """Another name for `input_processor`."""
        return self.input_processor

    @property
    def failure(self) -> str | None:
        """Why no step can run any more, if so. Any thread may ask."""
        return self.runner.failure

    def add(self, parent: ParentRequest) -> None:
        """Queues a request from `input_processor.prepare`. It joins the batch at a later step."""
        if any(answer.request.id in self._answers for answer in parent.answers):
            raise ParameterError("request_id", f"a request with the id {parent.id!r} is already in progress")
        parent.metrics.arrival_time = time.perf_counter()
        for answer in parent.answers:
            self._answers[answer.request.id] = parent, answer
            self.scheduler.add(answer.request)

    def abort(self, request_id: str) -> RequestOutput | None:
        """Ends a request and frees its pages at once. None if it has already ended."""
        parent, _ = self._answers.get(request_id, (None, None))
        if parent is None or parent.id != request_id:
            return None
        for answer in parent.answers:
            if not answer.finish_reason:
                answer.finish("abort")
            self.scheduler.remove(answer.request)
        return self._report(parent)

    def step(self) -> list[RequestOutput]:
        """Runs one forward. Returns the requests that ended, and the streaming ones that have news."""
        windows = self.scheduler.schedule()
        if not windows:
            return []
        with torch.inference_mode(), self._on_device():
            if faults := self.runner.embed_images(windows):
                return self._fail(faults)  # the other windows are scheduled again by the next step
            hidden = self.runner.forward(windows)
            # Position p of a window is row origin + p of the forward.
            ends = accumulate(window.end - window.start for window in windows)
            origins = [end - window.end for end, window in zip(ends, windows, strict=True)]
            self._record(windows, origins, hidden)
            active, blocks, offsets = [], [], []
            for window, origin in zip(windows, origins, strict=True):
                if window.whole:
                    active.append(self._answers[window.request.id])
                    for block in active[-1][1].decoder.blocks:
                        blocks.append(block)
                        offsets.append(origin - block.request.shift)
            if not active:
                return []
            batch = SampleBatch(blocks)
            rows = batch.positions + np.repeat(offsets, batch.counts)
            proposals = self.runner.head.propose(hidden, rows, batch)
            stats, scores = proposals.to_host()
        output, faults = self.sampler.commit(batch, stats)
        return self._advance(active, Step(output, output.writes()), scores, faults | proposals.faults)

    def stats(self) -> EngineStats:
        totals = self._totals
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            num_pages=self.pool.num_pages,
            held_pages=self.pool.num_pages - self.pool.available,
            forwards=totals["forwards"],
            rows=totals["rows"],
            proposing_forwards=totals["proposing_forwards"],
            generated_tokens=totals["generated_tokens"],
            prompt_tokens=totals["prompt_tokens"],
            cached_prompt_tokens=totals["cached_prompt_tokens"],
            preemptions=self.scheduler.preemptions,
        )

    def describe(self) -> str:
        kernels, slots = self.kernels, self.pool.slots
        dtype = str(kernels.dtype).removeprefix("torch.")
        return f"{self.config.model} on {kernels.device}: {kernels.name} backend, {dtype}, KV for {slots:,} tokens"

    def close(self) -> None:
        """Ends the other tensor-parallel ranks now, rather than with the process."""
        self.runner.close()

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton and CUDA graphs use the calling thread's current GPU."""
        return torch.cuda.device(self.kernels.device) if self.kernels.device.type == "cuda" else nullcontext()

    def _record(self, windows: list[ScheduledRequest], origins: list[int], hidden: Tensor) -> None:
        """Books a forward to the scheduler and to each request that took part."""
        number = self._totals["forwards"]
        self._totals.update(forwards=1, rows=origins[-1] + windows[-1].end)
        for window, origin in zip(windows, origins, strict=True):
            self.scheduler.complete(window)
            parent, _ = self._answers[window.request.id]
            if parent.last_forward < 0:
                parent.metrics.first_scheduled_time = time.perf_counter()
                self._totals.update(
                    prompt_tokens=len(parent.prompt.token_ids), cached_prompt_tokens=parent.cached_tokens
                )
            parent.metrics.forwards += parent.last_forward != number
            parent.last_forward = number
            if not window.request.reads_prefix_cache:
                self._score_prompt(parent, window, origin, hidden)

    def _score_prompt(self, parent: ParentRequest, window: ScheduledRequest, origin: int, hidden: Tensor) -> None:
        """Adds the log-probabilities of the prompt tokens that this window's rows predict."""
        scored, prompt = parent.prompt_logprobs or [], parent.prompt.token_ids
        if tokens := prompt[len(scored) : window.end + 1]:
            rows = origin + len(scored) - 1 + np.arange(len(tokens))
            scores = self.runner.head.score(hidden, rows, tokens, parent.params.prompt_logprobs or 0)
            scored += [logprobs_of(score.token, score, self.tokenizer) for score in scores]
        window.request.reads_prefix_cache = len(scored) == len(prompt)

    def _advance(
        self,
        active: list[tuple[ParentRequest, Answer]],
        step: Step,
        scores: NDArray[np.float32],
        faults: dict[str, str],
    ) -> list[RequestOutput]:
        news: dict[ParentRequest, None] = {}
        first = tokens = 0
        for parent, answer in active:
            decoder = answer.decoder
            last = first + len(decoder.blocks)
            settled = 0
            if faults and answer.request.id in faults:
                answer.finish("error", faults[answer.request.id])
            else:
                if answer.scores is not None:
                    _keep_scores(answer, step, scores, first, last)
                decoder.advance(step, first)
                decoder.request.forwards += 1
                tokens += (settled := answer.collect(wrote=any(step.writes[first:last])))
            if settled and parent.metrics.first_token_time is None:
                parent.metrics.first_token_time = time.perf_counter()
            if answer.finish_reason:
                self.scheduler.remove(answer.request)
            if answer.finish_reason or parent.report == "drafts" or (settled and parent.report == "text"):
                news[parent] = None
            first = last
        self._totals.update(generated_tokens=tokens, proposing_forwards=len(active))
        return self._reports(news)

    def _fail(self, faults: dict[str, str]) -> list[RequestOutput]:
        news: dict[ParentRequest, None] = {}
        for answer_id, reason in faults.items():
            parent, answer = self._answers[answer_id]
            answer.finish("error", reason)
            self.scheduler.remove(answer.request)
            news[parent] = None
        return self._reports(news)

    def _reports(self, news: Iterable[ParentRequest]) -> list[RequestOutput]:
        return [self._report(parent) for parent in news if parent.report != "final" or parent.finished]

    def _report(self, parent: ParentRequest) -> RequestOutput:
        if parent.finished:
            parent.metrics.finished_time = time.perf_counter()
            for answer in parent.answers:
                del self._answers[answer.request.id]
        return parent.output()


def _keep_scores(answer: Answer, step: Step, scores: NDArray[np.float32], first: int, last: int) -> None:
    """Each token keeps the log-probabilities of the step that wrote it."""
    batch, top = step.output.batch, answer.decoder.request.params.logprobs or 0
    assert answer.scores is not None
    for block in range(first, last):
        start, end = batch.starts[block : block + 2]
        for proposal, position in enumerate(batch.positions[start:end].tolist(), start):
            if position in step.writes[block] or batch.blocks[block].keeps_best:
                answer.scores[position] = read_scores(scores[proposal], top)
