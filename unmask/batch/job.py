"""One run of a job: check the files, find what is missing, answer it."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO, Protocol

from unmask.batch.input.columns import DECISION_SETTINGS, LegacyColumns
from unmask.batch.input.data_set import DataSet
from unmask.batch.input.files import InputOptions, Shard
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import Record
from unmask.batch.input.survey import Survey
from unmask.batch.options import RowOptions
from unmask.batch.output.destination import Destination, reach
from unmask.batch.output.jsonl import Output, Piped, Retry
from unmask.batch.output.lines import Result
from unmask.batch.output.manifest import (
    Identity,
    Manifest,
    answer_settings,
    code_digests,
    stored_manifest,
)
from unmask.config.engine import EngineConfig
from unmask.config.options import given_options
from unmask.entrypoints.progress import Progress
from unmask.errors import ParameterError
from unmask.heap import frozen_heap

LOG_SECONDS = 30.0  # between two lines of progress in a log
MAX_SHOWN_ERRORS = 5


class Engines(Protocol):
    """What answers a job's rows: one `Worker` in this process, or several `Replicas`."""

    def identify(self) -> Identity: ...
    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]: ...


Start = Callable[[EngineConfig, RowOptions], AbstractContextManager[Engines]]


def start_worker(config: EngineConfig, options: RowOptions) -> AbstractContextManager[Engines]:
    from unmask.batch.worker import Worker  # imports torch, which a driver of replicas does without

    return closing(Worker(config, options))


@dataclass(frozen=True, kw_only=True)
class Job:
    input: InputOptions
    output: Path | str | BinaryIO  # a str is a URL
    config: EngineConfig = field(default_factory=EngineConfig)
    options: RowOptions = field(default_factory=RowOptions)
    ordered: bool = False
    retry_failed: bool = False
    allow_repeated_ids: bool = False
    limit: int | None = None  # only this many rows, from the first, are answered


@dataclass(frozen=True, slots=True)
class Summary:
    """Counts the rows of the whole output, those of earlier runs included."""

    rows: int
    failed: int
    repeated_ids: int
    cut: int  # rows with an answer that a limit on length ended, failed or not
    left: int  # rows of the input that a limit left unanswered


class JobProgress(Progress):
    """Also reports warnings and the first errors. In a log, where no bar is drawn, it writes a line now and then."""

    def __init__(self, total: int, done: int) -> None:
        super().__init__(total, done=done)
        self._total, self._earlier = total, done
        self._failed, self._logged = 0, 0.0
        self._warned: set[str] = set()

    def add_rows(self, results: Sequence[Result]) -> None:
        self.count(len(results), sum(row.tokens for row in results), sum(row.forwards for row in results))
        for result in results:
            if result.warning and result.warning not in self._warned:
                self._warned.add(result.warning)
                _say(result.warning)
            if result.error:
                self._failed += 1
                if self._failed <= MAX_SHOWN_ERRORS:
                    _say("".join(c if c.isprintable() else " " for c in result.error[:500]))
        if not self.is_drawn and self.seconds - self._logged >= LOG_SECONDS:
            self._logged, done = self.seconds, self._earlier + self.finished
            left = timedelta(seconds=round((self._total - done) * self.seconds / self.finished))
            _say(f"{done:,} of {self._total:,} rows ({done * 100 // self._total}%), {self._rates()}, {left} left")

    def summary(self) -> str:
        per_forward = f"{self.tokens_per_forward:.1f} tokens per forward"
        return f"{self.finished:,} rows in {self.seconds:.2f} s: {self._rates()}, {per_forward}"

    def _rates(self) -> str:
        return f"{self.finished / self.seconds:,.1f} rows/s, {self.tokens / self.seconds:,.0f} tokens/s"


def open_input(job: Job, shards: Sequence[Shard]) -> DataSet:
    """Reads the input once, and refuses what is wrong with it as a whole."""
    input = DataSet(shards, job.options.columns)
    _check_ids(input.found, job.allow_repeated_ids or (job.options.columns.legacy and len(shards) == 1))
    _check_decision_flags(input.found, job.options)
    _check_model_name(input.found, job.options.model_name or job.config.model)
    return input


def run_job(job: Job, start: Start) -> Summary:
    """Answers the rows that the output lacks. It may be interrupted at any point, and run again."""
    if isinstance(job.output, Path | str):
        with reach(job.output) as destination:
            return _run_to_file(job, destination, start)
    if job.retry_failed:
        raise ParameterError("retry_failed", "--retry-failed needs an output file, which says what failed")
    with find_shards(job.input) as shards:
        input, output = open_input(job, shards), Piped(job.output, job.ordered)
        _say(*input.found.notes)
        with start(job.config, replace(job.options, openai=input.found.openai)) as engines:
            _say(engines.identify().description)
            _answer(input, engines, output, job.limit)
    return _summary(input, output)


def _run_to_file(job: Job, destination: Destination, start: Start) -> Summary:
    own, version = destination.own_files, destination.version
    job = replace(job, options=replace(job.options, for_table=destination.is_typed_table))
    if version < 3:
        job = replace(job, options=replace(job.options, columns=LegacyColumns(**given_options(job.options.columns))))
    with find_shards(job.input, (*own, str(job.output), f"{job.output}.job"), job.options.columns.legacy) as shards:
        _check_overlap(shards, own)
        settings = answer_settings(job.config, job.options, shards)
        input = open_input(job, [_as_version_read_it(shard, version) for shard in shards])
        code = code_digests(job.config)
        manifest = Manifest(input=input.digests[-1], model_name=job.config.model, settings=settings, code=code)
        with closing(destination.open(input, job.options)) as output:
            _fill(output, job, input, manifest, start)
            with frozen_heap():
                output.finish(job.ordered)
            return _summary(input, output)


def _fill(output: Output, job: Job, input: DataSet, manifest: Manifest, start: Start) -> None:
    """Checks that the rows in the output are this job's, starts the engines, and answers the other rows."""
    found, path, saved, digests = input.found, output.target, output.saved_rows, input.digests
    manifest = manifest.after(path, saved, job.retry_failed, digests)  # what can be checked before the model loads
    resumed = stored_manifest(path) if saved else None
    has_more_room = resumed is not None and manifest.raises_a_limit_of(resumed)
    output.read(manifest, Retry(job.retry_failed, has_more_room, job.options.params.max_tokens, job.limit))
    _say(*found.notes)
    with start(job.config, replace(job.options, openai=found.openai, resumed=resumed)) as engines:
        model, decoding, description = engines.identify()
        manifest = replace(manifest, model=model, decoding=decoding).after(path, saved, job.retry_failed, digests)
        _say(description)
        if output.torn:
            _say(f"dropping a torn last line of {output.torn:,} bytes")
        output.begin(manifest)
        if output.done:
            _say(f"resuming: {output.done:,} of {found.rows:,} rows are done")
        _answer(input, engines, output, job.limit)


def _as_version_read_it(shard: Shard, version: int) -> Shard:
    """Turns off the checks for ambiguous input that came after a job began, so that its own command resumes it."""
    options = shard.options
    if version < 3 and options.quoting is None:
        options = replace(options, quoting=True)
    if version < 2:
        options = replace(options, input_format=shard.format)
    return replace(shard, options=options)


def _summary(input: DataSet, output: Output | Piped) -> Summary:
    return Summary(output.done, output.failed, input.found.repeats, output.cut, input.found.rows - output.done)


def _answer(input: DataSet, engines: Engines, output: Output | Piped, limit: int | None) -> None:
    total = input.found.rows
    if limit and limit < total:
        total = output.done + sum(not output.has(row) for row in range(1, limit + 1))
    with frozen_heap(), JobProgress(total, output.done) as progress:
        for results in filter(None, engines.run(input.missing(output.has, limit))):
            output.append(results)
            progress.add_rows(results)
    _say(progress.summary())


def _check_ids(found: Survey, allowed: bool) -> None:
    if not found.repeats:
        return
    repeats = f"repeated ids: {found.repeats:,}, such as {found.first_repeat}"
    if not allowed:
        raise ParameterError("input", f"{repeats}. To answer each of these rows anyway, give --allow-repeated-ids")
    found.notes.append(f"{repeats}. Each row is answered, and `row` tells them apart")


def _check_decision_flags(found: Survey, options: RowOptions) -> None:
    """Refuses flags that only shape generated text if every row is a decision, which writes none."""
    if found.decisions and (names := [name for name in options.params.given() if name not in DECISION_SETTINGS]):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        if found.decisions == found.rows:
            raise ParameterError(names[0], f"{flags} cannot be honoured: every row is a decision, which writes no text")
        _say(f"flags that apply to prompts, and not to the {found.decisions:,} decisions: {flags}")


def _check_model_name(found: Survey, served: str) -> None:
    """Refuses OpenAI Batch lines that all ask for another model, since every one of them would fail."""
    if len(found.models) == 1 and found.models.isdisjoint((None, served)):
        raise ParameterError(
            "served_model_name",
            f"every line asks for the model {reprlib.repr(*found.models)}, and this job runs {served!r}; "
            "to answer them with it, give that name as --served-model-name",
        )


def _check_overlap(shards: Sequence[Shard], own: Sequence[Path]) -> None:
    for path in own:
        if any(shard.is_at(path) for shard in shards):
            raise ParameterError("output", f"writing {path} would overwrite the input; give another --output")


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
