"""Turns `--output` into the output that its name, and the job that began there, ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from unmask.batch.input.files import SUFFIXES, codec_of, ending_of
from unmask.batch.options import RowOptions
from unmask.batch.output.files import scratch_of
from unmask.batch.output.flat import FlatTable
from unmask.batch.output.jsonl import Output
from unmask.batch.output.manifest import VERSION, path_of, stored_manifest
from unmask.batch.output.packed import PackedLines, journal_of
from unmask.batch.output.remote import Mirror, mirrored
from unmask.batch.output.table import Table
from unmask.errors import ParameterError

if TYPE_CHECKING:
    from unmask.batch.input.data_set import DataSet


class Destination:
    """Where a job writes. With a `mirror`, `name` is the local copy of a remote output."""

    def __init__(self, name: Path, mirror: Mirror | None = None) -> None:
        self._mirror = mirror
        self.path = path = name.resolve()
        if path.exists() and not path.is_file():
            raise ParameterError(
                "output", f"the output must be a regular file, or - for standard output; {name} is not"
            )
        if not path.parent.is_dir():
            raise ParameterError("output", f"cannot write {path}: there is no folder {path.parent}")
        begun = any(file.is_file() and file.stat().st_size for file in (path, journal_of(path)))
        # The format version of the job that has saved rows here, or today's if none has.
        self.version = stored.version if begun and (stored := stored_manifest(path)) else VERSION
        # Version 1 wrote plain JSON Lines under any name.
        self._format, self._codec = (_format_of(name), codec_of(name)) if self.version > 1 else ("jsonl", None)

    @property
    def own_files(self) -> tuple[Path, ...]:
        """The files that the job may write."""
        path = self.path
        return path, path_of(path), journal_of(path), scratch_of(path), scratch_of(path_of(path))

    @property
    def is_typed_table(self) -> bool:
        return self._format == "parquet" and self.version > 2

    def open(self, data: "DataSet", options: RowOptions) -> Output:
        ids, columns = data.found.ids, options.columns
        if self.is_typed_table:
            return Table(self.path, data, options, self._mirror)
        if self._format == "parquet":
            return FlatTable(self.path, None, ids, columns, self._mirror)
        if self._codec or self._mirror:
            return PackedLines(self.path, self._codec, ids, columns, self._mirror)
        return Output(self.path, ids, columns)


@contextmanager
def reach(output: Path | str) -> Iterator[Destination]:
    """The destination for a local path, or for a URL."""
    if isinstance(output, Path):
        yield Destination(output)
    else:
        _format_of(Path(output))  # before anything is downloaded
        with mirrored(output) as mirror:
            yield Destination(mirror.path, mirror)


def _format_of(name: Path) -> str:
    """Refuses a name that asks for a format other than JSON Lines and Parquet."""
    format, codec = SUFFIXES.get(ending_of(name) or ".jsonl"), codec_of(name)
    if (format == "jsonl" and codec in (None, "gzip", "zstd")) or (format == "parquet" and not codec):
        return format
    raise ParameterError(
        "output", f"the ending of {name.name} names no output format; use .parquet, .jsonl, .jsonl.gz, .jsonl.zst or -"
    )
