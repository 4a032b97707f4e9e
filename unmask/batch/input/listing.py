"""Finds the files that `--input` names, on this machine or behind a URL."""

import glob
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from urllib.parse import unquote

from fsspec.utils import glob_translate
from pyarrow.fs import FileSelector, FileSystem, FileType

from unmask.batch.input.cells import ColumnTypes
from unmask.batch.input.files import CODECS, SUFFIXES, Shard, ending_of, shown, unreadable
from unmask.batch.options import InputOptions
from unmask.batch.storage import is_url, locate, reaching
from unmask.errors import ParameterError

Own = Collection[Path | str]  # the files that a job writes, as resolved paths or URLs
_ENDINGS = f"{', '.join(SUFFIXES)}, with or without {', '.join(CODECS)}; say what it is with --input-format"
# A file with one of these endings probably has rows, so a folder that has one is refused and not read in part.
_UNREAD = {*CODECS, ".xz", ".lzma", ".lzo", ".snappy", ".deflate", ".gzip", ".zstd", ".zip", ".7z", ".orc", ".avro"}
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # of `datasets`
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def find_shards(options: InputOptions, own: Own = (), legacy: bool = False) -> Iterator[list[Shard]]:
    """The input's files in the order given, and by path within a folder or a glob, which skip the job's `own` files.

    With `legacy`, they are the files that a job of version 1 or 2 found.
    """
    shards: dict[object, Shard] = {}
    with ExitStack() as afterwards:
        for given in options.input:
            if given == "-":
                found = [_standard_input(options, afterwards)]
            elif is_url(given):
                with reaching(given, "input", "read"):
                    found = _remote_shards(given, options, own)
            else:
                found = _local_shards(given, options, own, legacy)
            for shard in found:
                key = shard.name if given == "-" or shard.fs else shard.path.resolve()
                if shards.setdefault(key, shard) is not shard:
                    raise ParameterError("input", f"--input has {shard.name} twice")
        if (options.delimiter or options.quoting is not None) and all(s.format != "csv" for s in shards.values()):
            raise ParameterError("input", "--delimiter and --quoting are for CSV; give --input-format csv with them")
        yield list(shards.values())


def _standard_input(options: InputOptions, afterwards: ExitStack) -> Shard:
    """A copy of it, since a job reads its input more than once."""
    try:
        path = Path(afterwards.enter_context(TemporaryDirectory(prefix="unmask-")), "input")
        with path.open("wb") as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
    except OSError as error:
        cause = f"it cannot be copied to {gettempdir()} ({error.strerror})"
        raise unreadable("standard input", f"{cause}. Set TMPDIR to a folder with room, or give a file") from None
    return Shard(path, "standard input", options.input_format or "jsonl", options)


def _local_shards(given: str, options: InputOptions, own: Own, legacy: bool) -> list[Shard]:
    path = Path(given).expanduser()
    if path.is_dir():
        base, matches = path, [path]
    elif _is_glob(given) and not path.exists():
        base, matches = _before_wildcards(path), list(map(Path, glob.glob(str(path), recursive=True)))
    else:
        return [_shard(path, given, options)]
    files = sorted({file for match in matches for file in _files_in(match) if file.resolve() not in own})
    if legacy:  # those versions knew no partitions and fewer endings, and a glob looked into folders such as _temporary
        files = [file for file in files if not file.name.startswith("_")]
        known = [file for file in files if file.suffix.lower() not in (".bz2", ".lz4", ".br")]
        known = [file for file in known if SUFFIXES.get(ending_of(file)) not in (None, "arrow")]
        if shards := [_shard(file, given, options) for file in (files if options.input_format else known)]:
            return shards
    return _data_files(given, base, files, options, None)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    below = map(Path, glob.glob("**", root_dir=path, recursive=True))
    return [path / p for p in below if not (path / p).is_dir() and not any(name[0] == "_" for name in p.parts)]


def _remote_shards(url: str, options: InputOptions, own: Own) -> list[Shard]:
    fs, inside = locate(url, "input")
    path, scheme = Path(inside), url.partition("://")[0]
    base = _before_wildcards(path)
    kind = fs.get_file_info(str(base)).type
    if kind == FileType.NotFound:
        raise unreadable(url, "there is no such file or folder, or your credentials do not show it")
    if kind == FileType.File and base == path:
        return [_shard(path, url, options, fs)]
    listed = fs.get_file_info(FileSelector(str(base), recursive=True))
    files = sorted(Path(each.path) for each in listed if each.is_file and f"{scheme}://{each.path}" not in own)
    if base != path:
        pattern = re.compile(glob_translate(inside))
        files = [file for file in files if any(pattern.match(str(each)) for each in (file, *file.parents))]
    files = [file for file in files if not any(name.startswith(".") for name in file.relative_to(base).parts)]
    return _data_files(url, base, files, options, fs)


def _is_glob(text: str) -> bool:
    return glob.escape(text) != text


def _before_wildcards(path: Path) -> Path:
    return Path(*takewhile(lambda name: not _is_glob(name), path.parts))


def _data_files(given: str, base: Path, files: list[Path], options: InputOptions, fs: FileSystem | None) -> list[Shard]:
    """The shards among the files that were found below `base`."""
    # Spark and Hadoop keep their records in names such as _SUCCESS and _temporary.
    files = [file for file in files if not any(name.startswith("_") for name in file.relative_to(base).parts)]
    if any(SUFFIXES.get(ending_of(file)) in ("arrow", "parquet") for file in files):
        files = [file for file in files if file.name not in _METADATA]
    shards = [_shard(file, given, options, fs) for file in files if options.input_format or ending_of(file) in SUFFIXES]
    if not shards:
        raise unreadable(given, f"no file there ends in {_ENDINGS}" if files else "it matches no file")
    for other in shards:
        if other.format != shards[0].format:
            kinds = f"{shards[0].name} is {shards[0].format} and {other.name} is {other.format}"
            raise unreadable(given, f"its shards disagree: {kinds}. Choose among them with a glob")
    if left := sorted(set(files) - {shard.path for shard in shards}):
        if unread := [file for file in left if file.suffix.lower() in _UNREAD]:
            cause = f"{shown(unread[0])} may have rows too, in a form that is not read"
            raise unreadable(given, f"{cause}. Unpack or convert it, or choose the other files with a glob")
        shards[0].notes.append(f"files that are left out for their endings: {len(left):,}, such as {shown(left[0])}")
    _add_partitions(shards, base)
    return shards


def _add_partitions(shards: list[Shard], base: Path) -> None:
    """Makes a column of each folder such as `lang=en` below `base`."""
    types = ColumnTypes()
    for shard in shards:
        pairs = (name.split("=", 1) for name in shard.path.relative_to(base).parent.parts if "=" in name[1:])
        shard.partition = {unquote(key): "" if text == _NULL_PARTITION else unquote(text) for key, text in pairs}
        for name, text in shard.partition.items():
            types.learn(name, text)
    for shard in shards:
        shard.partition = {name: types.read(name, text) or None for name, text in shard.partition.items()}


def _shard(path: Path, given: str, options: InputOptions, fs: FileSystem | None = None) -> Shard:
    """One of the files that `--input` names as `given`. `fs` is its file system, if that is remote."""
    name = shown(f"{given.partition('://')[0]}://{path}" if fs else path)
    if not fs and not path.is_file():
        why = "it is not a regular file; pipe it to --input -" if path.exists() else "there is no such file"
        raise unreadable(name, why)
    if not (format := options.input_format or SUFFIXES.get(ending_of(path))):
        raise unreadable(name, f"its name does not end in {_ENDINGS}")
    return Shard(path, name, format, options, fs)
