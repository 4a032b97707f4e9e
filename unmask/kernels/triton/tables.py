"""Tables of measured tiles: those that ship in chips/, and those that `unmask tune` stores for a user's own GPU."""

import json
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import triton
import xxhash
from pydantic import TypeAdapter

VERSION = 1  # of the files' format
SHIPPED = Path(__file__).with_name("chips")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tile:
    """The share of one program. Sizes are powers of two."""

    rows: int = 0
    columns: int = 0  # output features in a matmul, keys in attention
    warps: int = 4
    stages: int = 3  # loop iterations whose loads are in flight
    heads: int = 1  # KV heads that share an attention tile, at most
    slices: int = 1  # programs that share a head's values
    interior: bool = False  # attention has a second loop, with no mask, for the keys that the whole tile sees
    # When tiles are few, their loops are split until each processor has this many programs. 0 never splits, and None
    # takes as many as usually fit.
    fill: int | None = None
    library: bool = False  # PyTorch's own kernel does the work instead


LIBRARY = Tile(library=True)


@dataclass(frozen=True, slots=True)
class Problem:
    """What a tile is chosen for."""

    operation: str  # linear, gated, logits, experts, head or attention
    stored: str  # the type of the weights or of the KV cache: a format's name, or as `type_name` gives it
    inputs: str  # the type of the rows that meet them
    shape: tuple[int, ...]  # of the weights, or of the heads
    # For experts, the mean that one gets. For attention, the queries of one request and KV head, or with heads wider
    # than 128, all the queries of the forward.
    rows: int


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of a table: the tile for some problems."""

    operations: tuple[str, ...]
    stored: tuple[str, ...]
    inputs: str
    rows: tuple[int, int | None]  # the fewest and the most
    tile: Tile
    shape: tuple[int, ...] = ()  # the last sizes of the problem's shape, so that none stands for any shape

    def covers(self, problem: Problem) -> bool:
        fewest, most = self.rows
        return (
            problem.operation in self.operations
            and problem.stored in self.stored
            and problem.inputs == self.inputs
            and fewest <= problem.rows <= (most or problem.rows)
            and problem.shape[len(problem.shape) - len(self.shape) :] == self.shape
        )


Table = tuple[Entry, ...]  # The first entry that covers a problem decides it.
_TABLE = TypeAdapter(Table)


def type_name(dtype: torch.dtype) -> str:
    """bfloat16 and float16 run equally fast, so they share their tiles."""
    return {4: "float32", 2: "half", 1: "fp8"}[dtype.itemsize]


def cache_folder() -> Path:
    """Where unmask keeps what it has measured or checked on this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unmask"


@cache
def source_digest(folder: Path) -> str:
    """A hash of the Python files under a folder of the package, and of the shipped tables."""
    files = sorted([*folder.rglob("*.py"), *SHIPPED.glob("*.json")])
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


@cache
def shipped_table(capability: int) -> Table:
    file = SHIPPED / f"sm_{capability}.json"
    return _TABLE.validate_python(json.loads(file.read_bytes())["entries"]) if file.exists() else ()


def tuned_path(chip: str) -> Path:
    return cache_folder() / "tiles" / f"{re.sub(r'[^a-z0-9]+', '-', chip.lower())}.json"


def read_tuned(chip: str) -> Table:
    """The table that `unmask tune` stored for this chip. One that is stale or damaged is ignored, with a warning."""
    path, fault = tuned_path(chip), "it is damaged or cannot be read"
    try:
        stored, header = json.loads(path.read_bytes()), _header(chip)
        if key := next((key for key in header if stored[key] != header[key]), None):
            fault = f"it was made for {key} {stored[key]!r:.60}, not {header[key]!r}"
        elif _checksum(table := _TABLE.validate_python(stored["entries"])) == stored["checksum"]:
            return table
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    _warn_once(f"Ignoring the tuned tiles in {path}, since {fault}. Run `unmask tune` again, or delete the file")
    return ()


def write_tuned(chip: str, entries: Sequence[Entry]) -> Path:
    """Replaces the chip's table in one step, so that an engine that is starting never reads half of it."""
    path, table = tuned_path(chip), tuple(entries)
    lines = _TABLE.dump_python(table, mode="json", exclude_defaults=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(json.dumps(_header(chip) | {"checksum": _checksum(table), "entries": lines}, indent=1))
    return draft.replace(path)


def _header(chip: str) -> dict[str, object]:
    """A tile is known to fit and to compute rightly only with the chip, compiler and kernels that it was tried on."""
    return {"version": VERSION, "chip": chip, "triton": triton.__version__, "kernels": source_digest(SHIPPED.parent)}


def _checksum(table: Table) -> str:
    return xxhash.xxh3_64_hexdigest(_TABLE.dump_json(table, exclude_defaults=True))


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
