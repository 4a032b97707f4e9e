"""One file of the input: its format, and how it is opened."""

import hashlib
import io
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
import xxhash
from pyarrow.fs import FileSystem

from unmask.batch.input.cells import ColumnTypes
from unmask.batch.options import Format, InputOptions
from unmask.batch.storage import reaching
from unmask.config.strict_json import most_repeated
from unmask.errors import ParameterError

TABLES = ("parquet", "arrow")  # the formats that store their columns' types
KeyPath = tuple[str, ...]  # a column's name, and the keys that lead to a value inside it
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
}
CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".br": "brotli"}
MAX_LINE = 2**24  # characters
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str  # with its "\n"
    fault: str | None


@dataclass(slots=True)
class Shard:
    """One file of the input."""

    path: Path
    name: str  # for messages
    format: Format
    options: InputOptions
    fs: FileSystem | None = None  # None for a local file
    partition: Mapping[str, Any] = field(default_factory=dict)  # the columns that its folders give, as in `lang=en`
    notes: list[str] = field(default_factory=list)  # for the user, such as which files beside it were skipped
    types: ColumnTypes | None = None  # of a CSV's columns, once they are known
    structs: frozenset[KeyPath] = frozenset()  # where a table has Arrow structs, once it has been opened

    def unreadable(self, cause: str) -> ParameterError:
        return unreadable(self.name, cause)

    def check_names(self, names: list[str]) -> None:
        if len(set(names)) < len(names):
            raise self.unreadable(f"it has two columns named {most_repeated(names)}")

    def stamp(self) -> tuple[int, int | None] | None:
        """Its size and the time of its last change, or None if it is gone."""
        if self.fs:
            with reaching(self.name, "input", "read"):
                info = self.fs.get_file_info(str(self.path))
            return (info.size, info.mtime_ns) if info.is_file else None
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None

    @property
    def buffer_size(self) -> int:
        """The bytes to read at a time. Each read of a remote file is a request."""
        return 2**22 if self.fs else 2**16

    def open(self) -> IO[bytes]:
        """Its bytes as they are stored."""
        with reaching(self.name, "input", "read"):
            return self.fs.open_input_file(str(self.path)) if self.fs else self.path.open("rb")

    def digest(self) -> str:
        with reaching(self.name, "input", "read"), pyarrow.input_stream(self.open(), None, self.buffer_size) as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()

    def lines(self) -> Iterator[Line]:
        codec = codec_of(self.path)
        if codec and (stamp := self.stamp()) and not stamp[0]:  # Arrow would take it for an archive of nothing
            raise self.unreadable("the archive is cut short: it has no bytes")
        try:
            stream = pyarrow.input_stream(self.open(), codec, self.buffer_size)
            with io.TextIOWrapper(stream, encoding="utf-8", errors="surrogateescape") as file:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    if number == 1 and ("\0" in text or text.startswith(("\udcff\udcfe", "\udcfe\udcff"))):
                        raise self.unreadable(
                            "it is UTF-16, binary, or compressed without an ending such as .gz; save it as UTF-8"
                        )
                    yield _checked(number, text, file)
        except OSError as error:
            cause = f"the archive is cut short or damaged ({error})" if codec else str(error)
            raise self.unreadable(error.strerror or cause) from None


def _checked(number: int, text: str, file: IO[str]) -> Line:
    """Gives a line a fault if it is too long or not UTF-8. The rest of a long line is read and dropped."""
    fault = None
    if len(text) > MAX_LINE and not text.endswith("\n"):
        quotes = text.count('"')
        while text and not text.endswith("\n"):
            quotes += (text := file.readline(MAX_LINE)).count('"')
        # A short line takes its place, with an open quote if it had one, so that a CSV reader stays in step.
        text, fault = '"\n' if quotes % 2 else "-\n", f"the line is longer than {MAX_LINE:,} characters"
    elif not text.isascii() and _UNDECODED.search(text):
        fault = "the line is not UTF-8; save the file as UTF-8"
    return Line(number, text.removeprefix("\ufeff"), fault)  # joined files have a BOM on later lines too


def shown(text: object, keep: str = "") -> str:
    """Text that is safe to print: its line breaks and terminal codes are escaped, but for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def say(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def unreadable(name: object, cause: str) -> ParameterError:
    return ParameterError("input", f"cannot read {shown(name)}: {cause}")


def codec_of(path: Path) -> str | None:
    return CODECS.get(path.suffix.lower())


def ending_of(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `a.csv.gz`."""
    return (Path(path.stem) if codec_of(path) else path).suffix.lower()


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
