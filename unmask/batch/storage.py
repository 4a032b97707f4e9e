"""Finds the file system behind a URL. Each client takes its credentials and endpoint from its usual places."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyarrow import fs

from unmask.errors import ParameterError

SCHEMES = ("s3", "gs", "hf")


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text) is not None


def locate(url: str, option: str) -> tuple[fs.FileSystem, str]:
    """A URL's file system, and its path there. `option` is the flag that gave it, `input` or `output`."""
    scheme, _, path = url.partition("://")
    bucket = path.partition("/")[0]
    if scheme not in SCHEMES:
        raise ParameterError(option, f"--{option} takes s3://, gs:// and hf:// URLs, and not {scheme}://")
    if not re.fullmatch(r"[\w.-]+", bucket):  # the URL is not shown, since it may hold a secret key
        raise ParameterError(
            option, f"--{option} must be like {scheme}://NAME/PATH. Give credentials and endpoints in the environment"
        )
    with reaching(url, option, "reach"):
        if scheme == "hf":
            from huggingface_hub import HfFileSystem

            system = fs.PyFileSystem(fs.FSSpecHandler(HfFileSystem()))
        else:
            # Google's client would retry for 15 minutes, even if the fault is that it has no credentials.
            query = "?retry_limit_seconds=30" if scheme == "gs" else ""
            system, _ = fs.FileSystem.from_uri(f"{scheme}://{bucket}{query}")
    return system, path.rstrip("/")


@contextmanager
def reaching(url: str, option: str, verb: str) -> Iterator[None]:
    """Turns a storage client's error into a message such as "cannot read URL: access denied"."""
    try:
        yield
    except ParameterError:
        raise
    except Exception as error:  # noqa: BLE001 - the clients' errors have no common class
        raise ParameterError(option, f"cannot {verb} {url}: {error}") from None
