"""Keeps one engine's batch full of rows."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from unmask.batch.decoding import start_engine
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.output.lines import Outcome, Result, as_plain, to_line
from unmask.batch.output.manifest import Identity, model_digest
from unmask.batch.rows import check_flags, may_compile, open_row
from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.engine.inputs.processor import InputProcessor
from unmask.entrypoints.engine_thread import EngineDeadError, EngineThread
from unmask.entrypoints.rounds import RoundDriver, Work, run_work
from unmask.errors import GenerationError, ParameterError
from unmask.heap import GarbageLimit, full_collections_postponed

EQUAL_ANSWERS = "n is above 1 at temperature 0, so a row's answers will be equal; raise the temperature to vary them"


class Task(Work):
    """One row, with the figures of its finished rounds."""

    def __init__(self, record: Record, inputs: InputProcessor, options: RowOptions) -> None:
        super().__init__(open_row(record, inputs, options))
        self.record = record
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
        line = self.result | {"row": self.record.number}
        fields = as_plain(line)
        error = fields["error"] and f"{self.record.place}: {fields['error']['message']}"
        cut = Outcome.of(fields).cut
        return Result(self.record.number, to_line(line), error, self.tokens, self.forwards, self.warning, cut)


class _BaseWorker:
    """An engine that is set up for one job's rows."""

    def __init__(self, config: EngineConfig, options: RowOptions, start: Callable[[EngineConfig], Engine]) -> None:
        self.engine, self._decoding = start_engine(config, options.resumed, start)
        self._compiler = ThreadPoolExecutor(1, "unmask-grammar")  # so that the engine steps while a grammar compiles
        try:
            check_flags(self.engine.input_processor, options)  # a bad flag stops the job, not each of its rows
        except ParameterError:
            self.close()
            raise
        if self.engine.tokenizer and (options.has_forms or options.tool_fields):
            self.engine.input_processor.grammars.vocabulary()  # This holds the GIL, so later it would pause all rows.
        if config.seed is not None and options.params.seed is None:  # a row's seed then follows its id, not its turn
            options = replace(options, params=replace(options.params, seed=config.seed))
        self._options = options

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        self.engine.close()

    def identify(self) -> Identity:
        return Identity(model_digest(self.engine.folder), self._decoding, self.engine.describe())


class Worker(_BaseWorker):
    """Answers a stream of rows, and steps the engine on the caller's thread."""

    def __init__(self, config: EngineConfig, options: RowOptions) -> None:
        super().__init__(config, options, Engine)
        self._driver = RoundDriver[Task](self.engine)
        self._ready: deque[Task] = deque()  # their first round is prepared, and waits for a place in the engine
        self._compiling: deque[tuple[Task, Future[None]]] = deque()

    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]:
        """Yields the rows that each step finishes. It reads a batch ahead of the engine, and no further."""
        garbage = GarbageLimit()
        with full_collections_postponed():
            for record in records:
                self.add(record)
                while len(self._ready) + len(self._compiling) >= self.engine.config.max_num_seqs:
                    yield self.step()
                garbage.check()
            while self._ready or self._compiling or self._driver.running:
                yield self.step()

    def add(self, record: Record) -> None:
        task = Task(record, self.engine.input_processor, self._options)
        if may_compile(record, self._options):
            self._compiling.append((task, self._compiler.submit(task.next_round)))
        else:
            task.next_round()
            self._ready.append(task)

    def step(self) -> list[Result]:
        """Fills the free places, and runs one forward."""
        done, running = [], self._driver.running
        while self._compiling and (self._compiling[0][1].done() or not (self._ready or running)):
            task, compiled = self._compiling.popleft()
            compiled.result()  # only an idle engine has to wait here
            self._ready.append(task)
        # A spare batch waits in the engine, so that requests which wait for a shared prefix leave no place empty.
        while self._ready and len(running) < 2 * self.engine.config.max_num_seqs:
            self._driver.submit(task := self._ready.popleft())
            done += [task] if task.done else []
        return [task.as_result() for task in done + self._driver.step()]


class SharedWorker(_BaseWorker):
    """Answers concurrent calls from an `EngineThread`, so that the batch does not drain at the end of each."""

    def __init__(self, config: EngineConfig, options: RowOptions) -> None:
        super().__init__(config, options, self._start_thread)

    def _start_thread(self, config: EngineConfig) -> Engine:
        self._thread = EngineThread(config)
        self._thread.freeze_heap()
        return self._thread.engine

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        self._thread.close()

    async def answer(self, records: Sequence[Record]) -> list[Result]:
        try:
            return await asyncio.gather(*map(self._answer_row, records))
        except EngineDeadError as error:
            raise GenerationError(str(error)) from None

    async def _answer_row(self, record: Record) -> Result:
        task = Task(record, self.engine.input_processor, self._options)
        pool = self._compiler if may_compile(record, self._options) else None
        await run_work(task, partial(self._thread.submit, caller=self), pool)  # as one caller, rows run in order
        return task.as_result()
