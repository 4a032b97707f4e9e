"""What the routes share: the engine, and the requests in progress."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from starlette.requests import Request

from unmask.engine.output.logs import length_of
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import ParentRequest
from unmask.entrypoints.async_llm import AsyncLLM
from unmask.entrypoints.engine_thread import Outputs
from unmask.server.config import ServerConfig
from unmask.server.http import ServiceError
from unmask.server.metrics import Metrics

logger = logging.getLogger(__name__)

TASKS_PER_TURN = 8
SECONDS_PER_STREAM = 0.002  # between two chunks of a stream, for each other stream. A chunk costs about 0.1 ms


class Service:
    """The server's state, for one event loop. It exists before the model loads, so that /health answers at once."""

    def __init__(self, config: ServerConfig, model: str) -> None:
        self.config = config
        self.model_name = config.served_model_name or model
        self.created = int(time.time())
        self.metrics = Metrics(self.model_name)
        self.llm: AsyncLLM | None = None
        self.draining = False
        self.capacity = 0  # the most answers that may be running or queued
        self._jobs: dict[Job, int] = {}  # each job's number of answers, taken as 1 until its body has been read
        self._load = 0  # their sum
        self._idle = asyncio.Event()
        self._turns = asyncio.Semaphore(TASKS_PER_TURN)

    @staticmethod
    def of(request: Request) -> "Service":
        return request.app.state.service

    def start(self, llm: AsyncLLM) -> None:
        self.metrics.watch(llm)
        llm.engine.pacer.seconds_per_stream = SECONDS_PER_STREAM
        self.capacity = llm.engine.config.max_num_seqs + self.config.max_queue
        self.llm = llm

    async def take_turn(self) -> None:
        """Lets only a few tasks through in each pass of the event loop.

        Hundreds of requests can arrive or end at once, and a health check would otherwise wait for them all.
        """
        async with self._turns:
            await asyncio.sleep(0)

    def scrape(self) -> bytes:
        return self.metrics.render()

    def check_alive(self) -> None:
        if self.llm and self.llm.failure:
            raise ServiceError(503, "engine_dead", self.llm.failure)

    def ready(self) -> AsyncLLM:
        self.check_alive()
        if self.draining:
            raise ServiceError(503, "draining", "the server is shutting down")
        if self.llm is None:
            raise ServiceError(503, "loading", "the model is still loading")
        return self.llm

    @contextmanager
    def admit(self, request: Request) -> Iterator["Job"]:
        """Accepts a request, or raises a 503. Leaving the block aborts whatever it still has in the engine."""
        job = Job(self, self.ready(), request)
        self.reserve(job, 1)
        try:
            with job.cleanup:
                yield job
        finally:
            job.interruption = None  # Its traceback holds the job, and only a full collection would free that cycle.
            self._load -= self._jobs.pop(job)
            if not self._jobs:
                self._idle.set()

    def reserve(self, job: "Job", answers: int) -> None:
        """Counts a job's answers into the queue. One free place is enough, or a large request might never get in."""
        others = self._load - self._jobs.get(job, 0)
        if others >= self.capacity and not job.has_started:  # Refusing a later round would lose the earlier ones' work.
            raise ServiceError(503, "queue_full", "the queue is full; try again shortly")
        self._jobs[job], self._load = answers, others + answers
        self._idle.clear()

    async def drain(self, seconds: float) -> None:
        """Refuses new requests and waits for the accepted ones. Those left after `seconds` get an error."""
        self.draining = True
        if self._jobs:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)
        for job in self._jobs:
            job.interrupt(ServiceError(503, "draining", "the server shut down before the request finished"))


class Job:
    """One accepted HTTP request."""

    def __init__(self, service: Service, llm: AsyncLLM, request: Request) -> None:
        self.id: str = request.state.own_id
        self.request = request
        self.service = service
        self.llm = llm
        self.cleanup = ExitStack()
        self.deadline = asyncio.timeout(service.config.request_timeout)
        self.interruption: ServiceError | None = None
        self.has_started = False
        self._counted: dict[str, int] = {}  # the answers' tokens so far, by the id of the engine's request

    def interrupt(self, reason: ServiceError) -> None:
        """Ends the request with this error, by bringing its deadline forward to now."""
        if not self.interruption and not self.deadline.expired():
            self.interruption = reason
            self.deadline.reschedule(0)

    def submit(self, parents: Sequence[ParentRequest], hold: object = None) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Starts the requests. If there is no room it raises at once, so a stream is refused before its headers."""
        self.llm.engine.weights.check_ready()
        if (answers := sum(len(parent.answers) for parent in parents)) > 1:
            self.service.reserve(self, answers)
        self.has_started = True
        return self._checked(self.cleanup.enter_context(self.llm.submit(parents, hold)))

    async def _checked(self, outputs: Outputs) -> AsyncIterator[tuple[int, RequestOutput]]:
        async for number, output in outputs:
            self._count_tokens(output)
            if output.finished:
                await self.service.take_turn()
                self.service.metrics.observe(output)
            for answer in output.outputs:
                if answer.finish_reason == "error":
                    logger.error("Generation failed for request %s: %r", output.request_id, answer.error)
                    raise ServiceError(500, "generation_failed", f"generation failed: {answer.error}")
            yield number, output

    def _count_tokens(self, output: RequestOutput) -> None:
        state = self.request.scope["state"]  # The log finds the counts there.
        prompt, completion = state["tokens"]
        if (before := self._counted.get(output.request_id)) is None:
            prompt += len(output.prompt_token_ids)
        now = self._counted[output.request_id] = sum(length_of(answer, "token_ids") for answer in output.outputs)
        state["tokens"] = prompt, completion + now - (before or 0)
