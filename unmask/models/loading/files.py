"""Opens a folder's safetensors files, sharded or not, and lists their tensors."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from unmask.errors import ModelError
from unmask.models.loading.damage import WeightsFile
from unmask.models.loading.folder import INDEX, WEIGHTS, ModelFolder

logger = logging.getLogger(__name__)

LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True, slots=True)
class Entry:
    """A tensor in a weights file, which has not been read yet."""

    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling
    read: Callable[[Any], Tensor]  # takes an index

    def at(self, first: int) -> "Entry":
        return Entry(self.shape[1:], self.dtype, lambda index: self.read(first)[index])

    def piece(self, rows: range, columns: range, columns_per_element: int = 1) -> Tensor:
        first, end = columns.start // columns_per_element, columns.stop // columns_per_element
        return self.read((slice(rows.start, rows.stop), slice(first, end)))


def open_entries(folder: ModelFolder) -> dict[str, Entry]:
    """Every tensor of the folder's weight files. Only their headers are read."""
    folder.fetch_weights()
    _refuse_two_sets(folder)
    entries = open_files(folder, sorted(folder.weight_files()))
    lacking = {name: file for name, file in folder.shard_of().items() if name not in entries}
    if lacking:  # the model may do without them, as without a tied head
        logger.warning("%s lacks tensors that the index lists: %s", some_of({*lacking.values()}), some_of({*lacking}))
    return entries


def _refuse_two_sets(folder: ModelFolder) -> None:
    """Refuses a folder with both one weights file and shards, since nothing says which of them are the newer."""
    if folder.on_hub or not (folder.path / WEIGHTS).is_file():
        return
    shards = set(map(str, folder.read(INDEX).section("weight_map").values())) - {WEIGHTS}
    if shards and all((folder.path / file).is_file() for file in shards):
        raise ModelError(
            f"{folder.name} has two sets of weights: {WEIGHTS}, and the shards that {INDEX} lists. "
            f"Remove {WEIGHTS} to use the shards, or the index to use {WEIGHTS}"
        )


def open_files(folder: ModelFolder, files: list[str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in files:
        path = folder.path / file
        if not path.is_file():
            raise ModelError(_why_missing(folder, file))
        try:
            handle = safe_open(path, "pt")
        except SafetensorError as error:
            with path.open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise ModelError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
            raise ModelError(f"{path} is truncated or damaged ({error}); download it again") from None
        weights = WeightsFile(path, handle)
        for name in handle.keys():  # noqa: SIM118 - a handle is not iterable
            if name in entries:
                raise ModelError(f"tensor {name} is in more than one file of {folder.name}")
            part = handle.get_slice(name)
            entries[name] = Entry(tuple(part.get_shape()), part.get_dtype(), partial(weights.read, name))
    return entries


def _why_missing(folder: ModelFolder, file: str) -> str:
    others = {path.name for path in folder.path.glob("*.safetensors") if not path.name.startswith("adapter")}
    if file == WEIGHTS and (others := others - {WEIGHTS}):
        return f"{folder.name} has {some_of(others)}, but no {INDEX} or {WEIGHTS}; download it again"
    # Pickles are never fetched, so a snapshot does not show them.
    pickled = folder.on_hub or any(path.suffix in (".bin", ".pt", ".pth") for path in folder.path.iterdir())
    if pickled and not folder.shard_of():
        return f"{folder.name} has no {file}; weights must be safetensors, as nothing is unpickled"
    return f"{folder.name} has no {file}; download it again"


def some_of(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
