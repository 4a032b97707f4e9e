"""Writes local files so that a crash leaves them whole, and says what to do when a write fails."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from unmask.errors import ParameterError


class DiskError(ParameterError):
    """A local file cannot be written."""


def journal_of(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def scratch_of(path: Path) -> Path:
    """Where a file's replacement is written. The name is fixed, so that kills leave at most one behind."""
    return path.with_name(f".{path.name}.unmask-scratch")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file that takes `path`'s place once it is complete and on disk."""
    scratch = scratch_of(path)
    with writing(path):
        scratch.unlink(missing_ok=True)
        scratch.touch(exist_ok=False)
        try:
            if path.exists():
                shutil.copymode(path, scratch)
            yield scratch
            _sync(scratch)
            scratch.replace(path)
            _sync(path.parent)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a message that says how to go on."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Once there is room" if full else f"Once you can write to it and to the folder {path.parent}"
        cause = error.strerror or error
        raise DiskError("output", f"cannot write {path}: {cause}. {advice}, the same command resumes the job") from None


def changed(path: Path) -> ParameterError:
    return ParameterError(
        "output",
        f"{path} was edited, replaced or deleted while the job ran, so the job has stopped. "
        "The same command does the rows that are missing",
    )


def locked(path: Path) -> BinaryIO:
    """Opens a file for appending, unless another run has it open."""
    with writing(path):
        file = path.open("ab", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ParameterError("output", f"another run is writing {path}; wait for it, or stop it") from None
    return file


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether the open file is still the one at `path`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
