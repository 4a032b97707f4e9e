"""One run of a job: check the files, find what is missing, answer it."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, redirect_stdout
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from unmask.batch.input.columns import DECISION_SETTINGS, LegacyColumns
from unmask.batch.input.data_set import DataSet
from unmask.batch.input.files import SUFFIXES, Shard, codec_of, ending_of, say, shown
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import Record
from unmask.batch.options import Job, RowOptions
from unmask.batch.output.files import journal_of, scratch_of
from unmask.batch.output.jsonl import Output, Piped
from unmask.batch.output.lines import Result, json_schema_of
from unmask.batch.output.manifest import Identity, Manifest, answer_settings, code_digests, path_of, version_at
from unmask.batch.output.packed import Packed
from unmask.batch.output.remote import mirrored
from unmask.batch.output.table import FlatTable, Table
from unmask.batch.storage import is_url
from unmask.config.engine import EngineConfig
from unmask.config.options import flag_of, given_options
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
                say(result.warning)
            if result.error:
                self._failed += 1
                if self._failed <= MAX_SHOWN_ERRORS:
                    say(shown(result.error[:500]))
        if not self.is_drawn and self.seconds - self._logged >= LOG_SECONDS:
            self._logged, done = self.seconds, self._earlier + self.finished
            left = timedelta(seconds=round((self._total - done) * self.seconds / self.finished))
            say(f"{done:,} of {self._total:,} rows ({done * 100 // self._total}%), {self._rates()}, {left} left")

    def summary(self) -> str:
        per_forward = f"{self.tokens_per_forward:.1f} tokens per forward"
        return f"{self.finished:,} rows in {self.seconds:.2f} s: {self._rates()}, {per_forward}"

    def _rates(self) -> str:
        return f"{self.finished / self.seconds:,.1f} rows/s, {self.tokens / self.seconds:,.0f} tokens/s"


def run_job(job: Job, config: EngineConfig, options: RowOptions, start: Start) -> int:
    """Answers the rows that the output lacks, and returns how many of all its rows have failed.

    It may be interrupted at any point, and run again.
    """
    with ExitStack() as afterwards:
        output: Output | Piped
        if job.output != "-":
            data, output, options = _open_files(job, config, options, afterwards)
        elif job.retry_failed:
            raise ParameterError("retry_failed", "--retry-failed needs an output file, which says what failed")
        else:
            data = open_input(job, config, options, afterwards.enter_context(find_shards(job)))
            output = Piped(sys.stdout.buffer, job.ordered)
        say(*data.notes)
        afterwards.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news to standard output
        with start(config, replace(options, openai=data.openai, has_forms=data.has_forms)) as engines:
            identity = engines.identify()
            if isinstance(output, Output):
                output.begin(identity)
            say(identity.description)
            _answer(data, engines, output, job.limit)
        if isinstance(output, Output):
            with frozen_heap():
                output.finish()
    _sum_up(job, data, output)
    return output.failed


def _open_files(
    job: Job, config: EngineConfig, options: RowOptions, afterwards: ExitStack
) -> tuple[DataSet, Output, RowOptions]:
    """Opens the input and the output, as their names and the version of any job that began there ask."""
    name, mirror = Path(job.output or ""), None
    if is_url(url := job.output or ""):
        _format_of(name)  # a wrong ending is refused before anything is downloaded
        mirror = afterwards.enter_context(mirrored(url))
        name = mirror.path
    path = name.resolve()
    if path.exists() and not path.is_file():
        raise ParameterError("output", f"the output must be a regular file, or - for standard output; {name} is not")
    if not path.parent.is_dir():
        raise ParameterError("output", f"cannot write {path}: there is no folder {path.parent}")
    version = version_at(path)
    # Version 1 wrote plain JSON Lines under any name.
    format, codec = (_format_of(name), codec_of(name)) if version > 1 else ("jsonl", None)
    columns = options.columns if version > 2 else LegacyColumns(**given_options(options.columns))
    options = replace(options, columns=columns, for_table=format == "parquet" and version > 2)

    own = path, path_of(path), journal_of(path), scratch_of(path), scratch_of(path_of(path))
    shards = afterwards.enter_context(find_shards(job, (*own, url, f"{url}.job"), columns.legacy))
    for file in own:
        if file.exists() and any(not shard.fs and file.samefile(shard.path) for shard in shards):
            raise ParameterError("output", f"writing {file} would overwrite the input; give another --output")
    data = open_input(job, config, options, [_as_version_read_it(shard, version) for shard in shards])

    if options.for_table:
        output: Output = Table(path, data, job, mirror, json_schema_of(options.params))
    elif format == "parquet":
        output = FlatTable(path, data, job, mirror)
    elif codec or mirror:
        output = Packed(path, data, job, mirror, codec)
    else:
        output = Output(path, data, job)
    afterwards.callback(output.close)
    settings, code = answer_settings(config, options, shards), code_digests(config)
    output.read(Manifest(input=data.digests[-1], model_name=config.model, settings=settings, code=code))
    return data, output, replace(options, resumed=output.resumed)


def open_input(job: Job, config: EngineConfig, options: RowOptions, shards: Sequence[Shard]) -> DataSet:
    """Reads the input once, and refuses a job whose flags do not suit its rows."""
    data = DataSet(shards, options.columns)
    if data.repeats:
        repeats = f"repeated ids: {data.repeats:,}, such as {data.first_repeat}"
        if not (job.allow_repeated_ids or (data.columns.legacy and len(data.shards) == 1)):
            raise ParameterError("input", f"{repeats}. To answer each of these rows anyway, give --allow-repeated-ids")
        data.notes.append(f"{repeats}. Each row is answered, and `row` tells them apart")
    if data.decisions and (names := [name for name in options.params.given() if name not in DECISION_SETTINGS]):
        flags = ", ".join(map(flag_of, names))
        if data.decisions == data.rows:
            raise ParameterError(names[0], f"{flags} cannot be honoured: every row is a decision, which writes no text")
        data.notes.append(f"flags that apply to prompts, and not to the {data.decisions:,} decisions: {flags}")
    served = options.model_name or config.model
    if len(data.models) == 1 and data.models.isdisjoint((None, served)):  # every line would fail
        raise ParameterError(
            "served_model_name",
            f"every line asks for the model {reprlib.repr(*data.models)}, and this job runs {served!r}; "
            "to answer them with it, give that name as --served-model-name",
        )
    return data


def _format_of(name: Path) -> str:
    """The format that an output's name asks for, which must be JSON Lines or Parquet."""
    format, codec = SUFFIXES.get(ending_of(name) or ".jsonl"), codec_of(name)
    if (format == "jsonl" and codec in (None, "gzip", "zstd")) or (format == "parquet" and not codec):
        return format
    raise ParameterError(
        "output", f"the ending of {name.name} names no output format; use .parquet, .jsonl, .jsonl.gz, .jsonl.zst or -"
    )


def _as_version_read_it(shard: Shard, version: int) -> Shard:
    """Turns off the checks for ambiguous input that came after a job began, so that its own command resumes it."""
    options = shard.options
    if version < 3 and options.quoting is None:
        options = replace(options, quoting=True)
    if version < 2:
        options = replace(options, input_format=shard.format)
    return replace(shard, options=options)


def _answer(data: DataSet, engines: Engines, output: Output | Piped, limit: int | None) -> None:
    if output.done:
        say(f"resuming: {output.done:,} of {data.rows:,} rows are done")
    total = data.rows
    if limit and limit < total:
        total = output.done + sum(not output.has(row) for row in range(1, limit + 1))
    with frozen_heap(), JobProgress(total, output.done) as progress:
        for results in filter(None, engines.run(data.missing(output.has, limit))):
            output.append(results)
            progress.add_rows(results)
    say(progress.summary())


def _sum_up(job: Job, data: DataSet, output: Output | Piped) -> None:
    """Counts the rows of the whole output, those of earlier runs included."""
    rows = f"all {data.rows:,}" if output.done == data.rows else f"{output.done:,} of {data.rows:,}"
    counts = f"{output.done - output.failed:,} answered, {output.failed:,} failed"
    counts += f", {output.cut:,} cut short" if output.cut else ""
    counts += f", {data.repeats:,} with a repeated id" if data.repeats else ""
    say(f"{'standard output' if job.output == '-' else job.output} has {rows} rows: {counts}")
    if output.cut and job.output != "-":
        say("to redo the cut rows, add --retry-failed and a larger --max-tokens or --max-model-len")
