"""Downloads files from the Hub, and says why it could not."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from huggingface_hub.utils.tqdm import tqdm

from unmask.errors import ModelError


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch_small(
    repository: str, revision: str | None, patterns: Sequence[str], failure: str, subfolders: bool = False
) -> Path:
    """Fetches the files that match, and returns their folder, which is named after its commit.

    `failure` is the start of the message if they cannot be fetched.
    """
    options: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": None if subfolders else "*/*"}
    with _explained(failure):
        return Path(snapshot_download(repository, revision=revision, tqdm_class=_NoBar, **options))


def fetch_large(repository: str, snapshot: Path, files: Sequence[str]) -> None:
    """Fetches the files that the snapshot lacks, with progress bars."""
    if missing := [file for file in files if not (snapshot / file).is_file()]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        with _explained(f"{missing[0]}{more} of {repository} could not be fetched from the Hub"):
            snapshot_download(repository, revision=snapshot.name, allow_patterns=list(map(glob.escape, missing)))


def fetch_if_present(repository: str, snapshot: Path, file: str) -> None:
    with _explained(f"{file} of {repository} could not be fetched from the Hub"), suppress(EntryNotFoundError):
        hf_hub_download(repository, file, revision=snapshot.name)


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's HTTP and Xet clients raise types of their own
        cause = " ".join(re.sub(r" \(Request ID: .*?\)", "", str(error)).split()) or type(error).__name__
        if isinstance(error, GatedRepoError):
            cause += " Accept its terms on the Hub, and then run `hf auth login` or set HF_TOKEN"
        raise ModelError(f"{failure}: {cause}") from error
