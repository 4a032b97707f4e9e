"""Keeps one engine's batch full of rows."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from unmask.batch.decoding import start_engine
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import Result, error_of, to_line
from unmask.batch.output.manifest import Identity, model_digest
from unmask.batch.rows import check_flags, may_compile, open_row
from unmask.config.engine import EngineConfig
from unmask.engine.request import Rounds
from unmask.entrypoints.rounds import RoundDriver, Work
from unmask.errors import ParameterError

EQUAL_ANSWERS = "n is above 1 at temperature 0, so a row's answers will be equal; raise the temperature to vary them"


class Task(Work):
    """One row, with the figures of its finished rounds."""

    def __init__(self, record: Record, rounds: Rounds) -> None:
        super().__init__(rounds)
        self.record = record
        self.first_round: Future[None] | None = None  # if it is prepared on the compiler's thread
        self.tokens = self.forwards = 0
        self.warning: str | None = None

    def next_round(self) -> None:
        for output in self.outputs.values():
            self.tokens += sum(len(answer.token_ids) for answer in output.outputs)
            self.forwards += sum(answer.forwards for answer in output.outputs)
        super().next_round()
        if any(request.params.n > 1 and request.params.temperature == 0 for request in self.requests):
            self.warning = EQUAL_ANSWERS

    def as_result(self) -> Result:
        number, error = self.record.number, error_of(self.result)
        line, error = to_line(self.result | {"row": number}), error and f"{self.record.place}: {error}"
        return Result(number, line, error, self.tokens, self.forwards, self.warning)

    @property
    def is_ready(self) -> bool:
        return self.first_round is None or self.first_round.done()


class Worker:
    def __init__(self, config: EngineConfig, options: RowOptions) -> None:
        self.engine, self._decoding = start_engine(config, options.resumed)
        try:
            check_flags(self.engine, options)  # a bad flag stops the job, not each of its rows
        except ParameterError:
            self.engine.close()
            raise
        if config.seed is not None and options.params.seed is None:  # it goes by row id, which a resume keeps
            options = replace(options, params=replace(options.params, seed=config.seed))
        self._options = options
        self._queue: deque[Task] = deque()
        self._compiler = ThreadPoolExecutor(1, "unmask-grammar")  # so that the engine steps while a grammar compiles
        self._compiling: deque[Task] = deque()
        self._driver = RoundDriver[Task](self.engine)

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        self.engine.close()

    def identify(self) -> Identity:
        digest = model_digest(self.engine.folder, self.engine.config.adapter)
        return Identity(digest, self._decoding, self.engine.describe())

    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]:
        """The rows that each step finishes. It reads a batch ahead of the engine, and no further."""
        for record in records:
            self.add(record)
            while len(self._queue) + len(self._compiling) >= self.engine.config.max_num_seqs:
                yield list(self.step().values())
        while self.has_work:
            yield list(self.step().values())

    @property
    def has_work(self) -> bool:
        return bool(self._queue or self._compiling or self._driver.running)

    def add(self, record: Record) -> Task:
        """Safe to call while another thread steps."""
        task = Task(record, open_row(record, self.engine, self._options))
        if may_compile(record, self._options):
            task.first_round = self._compiler.submit(task.next_round)
        (self._compiling if task.first_round else self._queue).append(task)
        return task

    def step(self) -> dict[Task, Result]:
        """Fills the free places, and runs one forward."""
        done, running = [], self._driver.running
        while self._compiling and (self._compiling[0].is_ready or not (self._queue or running)):
            self._queue.append(self._compiling.popleft())  # an idle engine waits for it
        # A spare batch waits in the engine, so that requests which wait for a shared prefix leave no place empty.
        while self._queue and len(running) < 2 * self.engine.config.max_num_seqs:
            task = self._queue.popleft()
            if task.first_round:
                task.first_round.result()
            else:
                task.next_round()
            self._driver.submit(task)
            done += [task] if task.done else []
        return {task: task.as_result() for task in done + self._driver.step()}


class SharedWorker:
    """Concurrent calls share the engine's batch, so it does not drain at the end of each."""

    def __init__(self, worker: Worker, thread: ThreadPoolExecutor | None = None) -> None:
        self.worker = worker
        self._thread = thread or ThreadPoolExecutor(1)
        self._waiting: dict[Task, asyncio.Future[Result]] = {}
        self._pump: asyncio.Task[None] | None = None

    async def answer(self, records: Sequence[Record]) -> list[Result]:
        futures = {self.worker.add(record): asyncio.get_running_loop().create_future() for record in records}
        self._waiting |= futures
        if self._pump is None or (self._pump.done() and not self._pump.exception()):
            self._pump = asyncio.create_task(self._step_until_idle())
        pump, results = self._pump, asyncio.gather(*futures.values())
        either: list[asyncio.Future[Any]] = [pump, results]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if pump.done():
            pump.result()  # an engine that has failed fails every call
        return await results

    async def _step_until_idle(self) -> None:
        while self._waiting:
            finished = await asyncio.get_running_loop().run_in_executor(self._thread, self.worker.step)
            for task, result in finished.items():
                self._waiting.pop(task).set_result(result)
