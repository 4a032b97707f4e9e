"""One run of a job: check the files, find what is missing, answer it."""

import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from unmask.batch.columns import DECISION_SETTINGS
from unmask.batch.manifest import Manifest, answer_settings, path_of
from unmask.batch.meter import Meter
from unmask.batch.output import Output, Result, scratch_of
from unmask.batch.readers import Format, Record, format_of, read_records, unreadable
from unmask.batch.rows import RowOptions
from unmask.batch.survey import Survey, digest, survey
from unmask.engine.config import EngineConfig
from unmask.errors import ParameterError


class Engines(Protocol):
    """One `Worker` in this process, or several elsewhere."""

    def identify(self) -> tuple[str, str]: ...
    def run(self, records: Iterable[Record]) -> Iterator[list[Result]]: ...


def start_worker(config: EngineConfig, options: RowOptions) -> AbstractContextManager[Engines]:
    from unmask.batch.worker import Worker  # imports torch, which a driver of replicas does without

    return closing(Worker(config, options))


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Path
    output: Path
    format: Format | None = None  # by default from the input's name
    config: EngineConfig = field(default_factory=EngineConfig)
    options: RowOptions = field(default_factory=RowOptions)
    ordered: bool = False


@dataclass(frozen=True, slots=True)
class Summary:
    """Of the whole output, earlier runs included."""

    rows: int
    failed: int
    repeated_ids: int


def run_job(job: Job, start: Callable[[EngineConfig, RowOptions], AbstractContextManager[Engines]]) -> Summary:
    """Answers the rows that the output lacks. It may be interrupted at any point, and run again."""
    path = job.output.resolve()
    _check_paths(job.input, path)
    format, options, stamp = job.format or format_of(job.input), job.options, _stamp(job.input)
    found = survey(job.input, format, options.prompt_column)
    _check_decision_flags(found, options)
    _check_model_name(found, options.model_name or job.config.model)
    settings = answer_settings(job.config, options, format)
    manifest = Manifest(input=digest(job.input), model_name=job.config.model, settings=settings)
    with Output(path) as output:
        if not output.is_empty:
            manifest.check(path)  # all but the model's digest, so that a mismatch is refused before the load
        _say(*found.notes)
        with start(job.config, replace(options, openai=found.openai)) as engines:
            model, description = engines.identify()
            manifest = replace(manifest, model=model)
            if output.is_empty:
                with _writing(path):
                    manifest.save(path)
            else:
                manifest.check(path)
            output.resume(found.rows)
            _say(description)
            if output.done:
                _say(f"resuming: {output.done:,} of {found.rows:,} rows are done")

            def missing() -> Iterator[Record]:
                for record in read_records(job.input, format, options.prompt_column):
                    if record.number > found.rows or not output.has(record.number):
                        _check_unchanged(job.input, stamp)
                        yield record
                _check_unchanged(job.input, stamp)

            with Meter(found.rows, output.done) as meter:
                for results in engines.run(missing()):
                    with _writing(path):
                        output.append(results)
                    meter.add(results)
            _say(meter.figures())
        if job.ordered:
            with _writing(path):
                output.sort()
        return Summary(found.rows, output.failed, found.repeats)


def _check_decision_flags(found: Survey, options: RowOptions) -> None:
    """A decision generates no text, so most decoding flags can only be meant for a file's other rows."""
    if found.decisions and (names := [name for name in options.params.given() if name not in DECISION_SETTINGS]):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        if found.decisions == found.rows:
            raise ParameterError(names[0], f"{flags} cannot be honoured: every row is a decision, which writes no text")
        _say(f"flags that apply to prompts, and not to the {found.decisions:,} decisions: {flags}")


def _check_model_name(found: Survey, served: str) -> None:
    """A file that was written for another service would otherwise end as a finished job of nothing but errors."""
    if len(found.models) == 1 and found.models.isdisjoint((None, served)):
        raise ParameterError(
            "served_model_name",
            f"every line asks for the model {reprlib.repr(*found.models)}, and this job runs {served!r}; "
            "to answer them with it, give that name as --served-model-name",
        )


def _check_paths(input: Path, output: Path) -> None:
    if not input.is_file():
        why = "it is not a regular file, which a resume could read again" if input.exists() else "there is no such file"
        raise unreadable(input, why)
    if output.exists() and not output.is_file():
        raise ParameterError("output", f"the output must be a regular file, which a resume can read; {output} is not")
    if not output.parent.is_dir():
        raise ParameterError("output", f"cannot write {output}: there is no folder {output.parent}")
    for path in (output, path_of(output), scratch_of(output), scratch_of(path_of(output))):
        if path.exists() and path.samefile(input):
            raise ParameterError("output", f"writing {path} would overwrite the input; give another --output")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _check_unchanged(input: Path, stamp: tuple[int, int]) -> None:
    if _stamp(input) != stamp:
        raise unreadable(input, "it changed while the job ran. Put it back as it was, and the same command resumes")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OSError(f"cannot write {path}: {cause}. Once there is room, the same command resumes the job") from None


def _say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
