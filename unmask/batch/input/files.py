"""Finds the files that `--input` names, and opens them."""

import glob
import hashlib
import io
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Literal, NamedTuple

import xxhash

from unmask.config.options import option, validate
from unmask.errors import ParameterError

Format = Literal["jsonl", "parquet", "csv", "text"]
SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".txt": "text",
}
CODECS = {".gz": "gzip", ".zst": "zstd"}
MAX_LINE = 2**24  # characters
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    input: Sequence[str] = option((), "A file, a folder, a glob in quotes, or - for standard input.")
    input_format: Format | None = option(None, "By default from each file's name, and jsonl for standard input.")
    delimiter: str | None = option(None, "A CSV's delimiter, or `tab`; by default the one that its header uses.")
    quoting: bool | None = option(None, "Whether double quotes enclose a CSV's cells, or are part of their text.")

    def __post_init__(self) -> None:
        validate(self)
        if "" in self.input:
            raise ParameterError("input", "--input is empty")
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '" \r\n'):
            raise ParameterError("delimiter", f"--delimiter is one character, such as ';'; got {self.delimiter!r}")


class Line(NamedTuple):
    number: int
    text: str  # with its "\n"
    fault: str | None


@dataclass(frozen=True, slots=True)
class Shard:
    """One file of the input."""

    path: Path
    name: str  # for messages
    format: Format
    options: InputOptions
    notes: list[str] = field(default_factory=list)  # for the user, such as which files beside it were skipped

    def unreadable(self, cause: str) -> ParameterError:
        return unreadable(self.name, cause)

    def lines(self) -> Iterator[Line]:
        try:
            with io.TextIOWrapper(open_bytes(self.path), encoding="utf-8", errors="surrogateescape") as file:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    if number == 1 and ("\0" in text or text.startswith(("\udcff\udcfe", "\udcfe\udcff"))):
                        raise self.unreadable(
                            "it is UTF-16, binary, or compressed under a name without .gz or .zst; save it as UTF-8"
                        )
                    yield _checked(number, text, file)
        except OSError as error:
            raise self.unreadable(error.strerror or f"the archive is cut short or damaged ({error})") from None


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


def unreadable(name: object, cause: str) -> ParameterError:
    return ParameterError("input", f"cannot read {name}: {cause}")


def codec_of(path: Path) -> str | None:
    return CODECS.get(path.suffix.lower())


def ending_of(path: Path) -> str:
    """The suffix that tells a file's format: `.csv` for `a.csv.gz`."""
    return (Path(path.stem) if codec_of(path) else path).suffix.lower()


def open_bytes(path: Path, codec: str | None = None) -> IO[bytes]:
    if not (codec := codec or codec_of(path)):
        return path.open("rb")
    import pyarrow

    if not path.stat().st_size:  # Arrow would take it for an archive of nothing
        raise OSError("it has no bytes")
    return pyarrow.input_stream(path, codec)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@contextmanager
def find_shards(options: InputOptions, own: Collection[Path] = ()) -> Iterator[list[Shard]]:
    """The input's files in the order given, and by path within a folder or a glob, which skip the job's `own` files."""
    shards: dict[object, Shard] = {}
    with ExitStack() as afterwards:
        for given in options.input:
            if given == "-":  # a job reads its input twice, so it keeps a copy
                copy = afterwards.enter_context(NamedTemporaryFile(prefix="unmask-"))
                shutil.copyfileobj(sys.stdin.buffer, copy)
                copy.flush()
                found = [Shard(Path(copy.name), "standard input", options.input_format or "jsonl", options)]
            else:
                found = _shards_of(given, options, own)
            for shard in found:
                if shards.setdefault(given if given == "-" else shard.path.resolve(), shard) is not shard:
                    raise ParameterError("input", f"--input has {shard.name} twice")
        if (options.delimiter or options.quoting is not None) and all(s.format != "csv" for s in shards.values()):
            raise ParameterError("input", "--delimiter and --quoting are for CSV; give --input-format csv with them")
        yield list(shards.values())


def _shards_of(given: str, options: InputOptions, own: Collection[Path]) -> list[Shard]:
    path = Path(given).expanduser()
    if "://" in given and not path.exists():
        raise unreadable(given, "only local files are read; mount it, or pipe it to --input -")
    if not (path.is_dir() or (glob.escape(given) != given and not path.exists())):
        return [_shard(path, options)]
    matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
    files = sorted({file for match in matches for file in _files_in(match) if file.resolve() not in own})
    # Spark and Hadoop keep their records in files such as _SUCCESS.
    files = [file for file in files if not file.name.startswith("_")]
    shards = [_shard(file, options) for file in files if options.input_format or ending_of(file) in SUFFIXES]
    if not shards:
        raise unreadable(given, f"no file there ends in {_ENDINGS}" if files else "it matches no file")
    for other in shards:
        if other.format != shards[0].format:
            kinds = f"{shards[0].name} is {shards[0].format} and {other.name} is {other.format}"
            raise unreadable(given, f"its shards disagree: {kinds}. Choose among them with a glob")
    if left := sorted(set(files) - {shard.path for shard in shards}):
        shards[0].notes.append(f"files that are left out for their endings: {len(left):,}, such as {left[0]}")
    return shards


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    below = map(Path, glob.glob("**", root_dir=path, recursive=True))
    return [path / p for p in below if not (path / p).is_dir() and not any(name[0] == "_" for name in p.parts)]


def _shard(path: Path, options: InputOptions) -> Shard:
    if not path.is_file():
        why = "it is not a regular file; pipe it to --input -" if path.exists() else "there is no such file"
        raise unreadable(path, why)
    if not (format := options.input_format or SUFFIXES.get(ending_of(path))):
        raise unreadable(path, f"its name does not end in {_ENDINGS}")
    return Shard(path, str(path), format, options)


_ENDINGS = f"{', '.join(SUFFIXES)}, with or without {' or '.join(CODECS)}; say what it is with --input-format"
