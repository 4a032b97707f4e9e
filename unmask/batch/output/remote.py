"""Keeps a job's files in remote storage, so that another machine can resume it.

The job works on copies in a temporary folder, as it would on a local output. An object cannot grow, so the remote
journal is a folder, OUTPUT.partial/, that gains a file of new lines every few seconds. Its `_run.json` names the run
that may add to it, and the files that this run began with. A run that finds another name there stops, and any file
that it adds too late is never read.
"""

import json
import logging
import re
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pyarrow.fs import FileSelector, FileType

from unmask.batch.output.files import DiskError, changed, journal_of, writing
from unmask.batch.output.manifest import path_of
from unmask.batch.storage import locate, reaching
from unmask.errors import ParameterError

logger = logging.getLogger(__name__)


class Pace(NamedTuple):
    every: float  # seconds between two uploads
    at_most: float  # seconds that a finished row may stay unsaved; after that the job waits for the upload, or stops


# On the Hub each upload is a commit, and their rate is limited.
PACES = {"s3": Pace(10, 60), "gs": Pace(10, 60), "hf": Pace(300, 600)}
CHUNK = 2**23  # bytes
DOWNLOADS = 8  # at a time
_RUN = "_run.json"  # readers of data sets skip names that start with an underscore
_PART = re.compile(r"_([0-9a-f]{16})-[0-9]{8}\.jsonl")


@contextmanager
def mirrored(url: str) -> Iterator["Mirror"]:
    """Fetches what earlier runs saved at a URL, and saves this run's last rows however it ends."""
    with tempfile.TemporaryDirectory(prefix="unmask-") as name:
        folder = Path(name).resolve()
        try:
            with closing(Mirror(url, folder)) as mirror:
                with reaching(url, "output", "read"):
                    mirror.fetch()
                yield mirror
        except DiskError:
            raise
        except ParameterError as error:  # the user knows the files by their URLs
            raise ParameterError(error.param, str(error).replace(str(folder), url.rpartition("/")[0])) from None


def _uploads(method: Callable[["Mirror"], None]) -> Callable[["Mirror"], None]:
    """Makes a method run on the mirror's upload thread, and its caller wait.

    On the main thread, Ctrl-C would close a stream early, which stores half an object.
    """

    def run(mirror: "Mirror") -> None:
        try:
            with reaching(mirror.url, "output", "write"):
                mirror._uploader.submit(method, mirror).result()
        except ParameterError as error:
            if not mirror._run:
                raise
            saved = f"{mirror._saved_rows:,} rows are saved in {mirror.url}.partial/, and the same command resumes"
            raise ParameterError("output", f"{str(error).rstrip('.')}. {saved}") from None

    return run


class Mirror:
    """Copies the output at `path`, its journal and its manifest to remote storage, from a thread of its own."""

    def __init__(self, url: str, folder: Path) -> None:
        self._fs, self._remote = locate(url, "output")
        if url.endswith(("/", "/.", "/..")) or "/" not in self._remote:
            raise ParameterError("output", f"--output must name a file, such as {url.rstrip('/')}/answers.parquet")
        self.url, self.path = url, folder / url.rpartition("/")[2]
        self._journal, self._parts_folder = journal_of(self.path), f"{self._remote}.partial"
        self._pace = PACES[url.partition(":")[0]]
        self._run = ""  # this run's name, once it has taken over
        self._parts: list[str] = []  # the files of the remote journal, in order
        self._size = self._saved_size = 0  # bytes of the local journal, and those of them that the parts hold
        self._saved_rows = 0
        self._saved_at = time.monotonic()  # rows that finished before this are saved
        self._saved_manifest = b""
        self._target_size: int | None = None
        self._uploader = ThreadPoolExecutor(1, "unmask-upload")
        self._closed = threading.Event()
        self._timer = threading.Thread(target=self._save_now_and_then, name="unmask-save", daemon=True)

    def fetch(self) -> None:
        """Downloads the manifest, the output and the journal, if they exist."""
        if self._download(f"{self._remote}.job", path_of(self.path)):
            self._saved_manifest = path_of(self.path).read_bytes()
        self._target_size = self._download(self._remote, self.path)
        self._parts = self._stored_parts()
        with ThreadPoolExecutor(DOWNLOADS) as pool:
            for data in pool.map(self._read_part, self._parts):
                with writing(self._journal), self._journal.open("ab") as file:
                    self._size += file.write(data[: data.rfind(b"\n") + 1])
                self._saved_rows += data.count(b"\n")
        self._saved_size = self._size

    @_uploads
    def take_over(self) -> None:
        """Makes this the run that may write. As the first write, it also finds out whether writing is allowed."""
        self._timer.start()
        self._switch_to(secrets.token_hex(8), self._parts)

    def grew(self, size: int) -> None:
        """Notes the journal's new size. It returns at once, unless uploads have fallen too far behind."""
        if self._size == self._saved_size:
            self._saved_at = time.monotonic()
        self._size = size
        if time.monotonic() - self._saved_at > self._pace.at_most:
            self.save()

    @_uploads
    def save(self) -> None:
        """Uploads the journal's new lines."""
        size, now = self._size, time.monotonic()
        if size == self._saved_size:
            return
        self._check_run()
        self._upload_manifest()  # first, since it has the fingerprints of the new lines
        part = _part_name(self._run, len(self._parts))  # after a failure it is used again, so no line is stored twice
        self._saved_rows += self._upload(self._journal, f"{self._parts_folder}/{part}", self._saved_size, size)
        self._parts.append(part)
        self._saved_at, self._saved_size = now, size

    @_uploads
    def replace_journal(self) -> None:
        """Replaces the remote journal, after rows were dropped from the local one. One write makes the switch."""
        self._check_run()
        run, size = secrets.token_hex(8), self._journal.stat().st_size
        part = _part_name(run, 0)
        rows = self._upload(self._journal, f"{self._parts_folder}/{part}", 0, size)
        self._switch_to(run, [])
        self._parts, self._size, self._saved_size, self._saved_rows = [part], size, size, rows

    @_uploads
    def save_target(self) -> None:
        self._check_run()
        if self._size_of(self._remote) != self._target_size:
            raise changed(self.path)
        self._upload_manifest()
        self._upload(self.path, self._remote, 0, self.path.stat().st_size)

    @_uploads
    def finish(self) -> None:
        """Notes that the remote output has all the rows, so that `close` deletes the remote journal."""
        self._upload_manifest()
        self._parts = []

    def close(self) -> None:
        self._closed.set()
        with self._uploader:
            if self._run:
                self._timer.join()
                self.save()
                if not self._parts:
                    self._delete_journal()

    def _delete_journal(self) -> None:
        try:
            with reaching(self.url, "output", "write"):
                self._check_run()
                self._fs.delete_dir(self._parts_folder)
        except ParameterError as error:
            logger.warning("%s.partial/ is no longer needed, and could not be deleted: %s", self.url, error)

    def _save_now_and_then(self) -> None:
        while not self._closed.wait(self._pace.every):
            try:
                self.save()
            except ParameterError as error:
                logger.warning("An upload failed, and will be tried again: %s", error)

    def _upload_manifest(self) -> None:
        if (data := path_of(self.path).read_bytes()) != self._saved_manifest:
            self._write(f"{self._remote}.job", data)
            self._saved_manifest = data

    def _switch_to(self, run: str, parts: list[str]) -> None:
        """From now on the remote journal is these parts, and then those that have this run's name."""
        self._write(f"{self._parts_folder}/{_RUN}", json.dumps({"run": run, "parts": parts}).encode())
        self._run = run

    def _check_run(self) -> None:
        with suppress(FileNotFoundError):
            if f'"run": "{self._run}"'.encode() in self._read_part(_RUN):
                return
        raise ParameterError("output", f"another run has taken over {self.url}, or its journal was deleted")

    def _stored_parts(self) -> list[str]:
        """The parts that the last run began with, and those that it added."""
        folder, url = self._parts_folder, f"{self.url}.partial"
        kind = self._fs.get_file_info(folder).type
        listed = self._fs.get_file_info(FileSelector(folder)) if kind == FileType.Directory else []
        names = {info.base_name for info in listed}
        if kind == FileType.File or any(name != _RUN and not _PART.fullmatch(name) for name in names):
            raise ParameterError("output", f"{url} is in the way of the job's own files; give another --output")
        if _RUN not in names:
            return []
        last = json.loads(self._read_part(_RUN))
        added = sorted(name for name in names if name.startswith(f"_{last['run']}-"))
        return [name for name in last["parts"] if name in names] + added

    def _size_of(self, path: str) -> int | None:
        """A remote file's size, or None if there is none."""
        info = self._fs.get_file_info(path)
        if info.type == FileType.Directory:
            raise ParameterError("output", f"--output must name a file, and {path} is a folder")
        return info.size if info.type == FileType.File else None

    def _read_part(self, name: str) -> bytes:
        with self._fs.open_input_stream(f"{self._parts_folder}/{name}") as stream:
            return stream.read()

    def _download(self, remote: str, local: Path) -> int | None:
        """Copies a remote file and returns its size, or None if there is none."""
        if size := self._size_of(remote):
            with self._fs.open_input_stream(remote, compression=None) as stream:
                while data := stream.read(CHUNK):
                    with writing(local), local.open("ab") as file:
                        file.write(data)
        return size

    def _write(self, remote: str, data: bytes) -> None:
        with self._fs.open_output_stream(remote) as stream:
            stream.write(data)

    def _upload(self, local: Path, remote: str, start: int, end: int) -> int:
        """Stores a range of a file's bytes as one object. Returns the number of lines in it."""
        lines = 0
        with local.open("rb") as file, self._fs.open_output_stream(remote, compression=None) as stream:
            file.seek(start)
            while data := file.read(min(CHUNK, end - file.tell())):
                stream.write(data)
                lines += data.count(b"\n")
        return lines


def _part_name(run: str, number: int) -> str:
    return f"_{run}-{number:08}.jsonl"
