"""Reads safetensors checkpoints, sharded or not, and accounts for every tensor in them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Matrix
from unmask.kernels.nvfp4 import GROUP, NVFP4Tensor
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.quantization import NVFP4Layout
from unmask.models.loading.source import Source, StoredMatrix, quantized

logger = logging.getLogger(__name__)

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Tensors that change no result here: buffers computed from the config, and scales for an 8-bit KV cache.
REDUNDANT = ("rotary_emb.inv_freq", "embeddings.position_ids", ".k_scale", ".v_scale")


@dataclass(frozen=True, slots=True)
class Entry:
    shape: tuple[int, ...]
    dtype: str  # in safetensors' spelling
    read: Callable[[Any], Tensor]  # takes an index


def open_entries(folder: ModelFolder) -> dict[str, Entry]:
    """Every tensor of the folder's weight files. Only their headers are read."""
    folder.fetch_weights()
    entries: dict[str, Entry] = {}
    for file in sorted(folder.weight_files()):
        path = folder.path / file
        if not path.is_file():
            raise ModelError(f"{folder.name} has no {file}; weights must be safetensors, as nothing is unpickled")
        try:
            handle = safe_open(path, "pt")
        except SafetensorError as error:
            raise ModelError(f"{path} is truncated or damaged ({error}); download it again") from None
        for name in handle.keys():  # noqa: SIM118 - a handle is not iterable
            if name in entries:
                raise ModelError(f"tensor {name} is in more than one file of {folder.name}")
            part = handle.get_slice(name)
            entries[name] = Entry(tuple(part.get_shape()), part.get_dtype(), _reader(handle, name))
    return entries


def _reader(handle: Any, name: str) -> Callable[[Any], Tensor]:
    return lambda index: handle.get_tensor(name)[index]  # a view of the mapped file: only what is used gets read


class Checkpoint(Source):
    def __init__(self, name: str, entries: dict[str, Entry], layout: NVFP4Layout | None, device: torch.device) -> None:
        self.name = name
        self.entries = entries
        self._layout = layout
        self._device = device
        self._unused = set(entries)
        self._passed_over: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.entries

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        entry = self._take(name, [shape], FLOATS)
        return lambda: entry.read(...)

    def matrix(self, module: str, shape: tuple[int, int], quantize: bool) -> StoredMatrix:
        layout = self._layout
        if layout and self._is_packed(module, layout):
            return self._packed(module, shape, layout)
        entry = self._take(f"{module}.weight", [shape], FLOATS)
        stored = StoredMatrix(
            f"{module}.weight", shape, FLOATS[entry.dtype], lambda rows, columns: entry.read(_index(rows, columns))
        )
        return quantized(stored, self._device) if quantize else stored

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        entry = self._take(name, [shape], FLOATS)

        def read(wanted: range, columns: range) -> Matrix:
            return entry.read((expert, *_index(rows[wanted.start : wanted.stop], columns)))

        return StoredMatrix(name, (len(rows), shape[2]), FLOATS[entry.dtype], read)

    def check_all_used(self) -> None:
        redundant = self._passed_over | {name for name in self._unused if name.endswith(REDUNDANT)}
        if unused := self._unused - redundant:
            raise ModelError(f"{self.name} has tensors that its config.json does not account for: {_some(unused)}")
        if redundant:
            logger.warning("%s has tensors that this engine has no need of: %s", self.name, _some(redundant))

    def _is_packed(self, module: str, layout: NVFP4Layout) -> bool:
        codes = self.entries.get(f"{module}.{layout.codes}")
        return (codes is not None and codes.dtype == "U8") or self.has(f"{module}.{layout.matrix_scale}")

    def _packed(self, module: str, shape: tuple[int, int], layout: NVFP4Layout) -> StoredMatrix:
        height, width = shape
        codes = self._take(f"{module}.{layout.codes}", [(height, width // 2)], ["U8"])
        groups = self._take(f"{module}.{layout.group_scales}", [(height, -(-width // GROUP))], ["F8_E4M3"])
        scale_name = f"{module}.{layout.matrix_scale}"
        scale = self._take(scale_name, [(), (1,)], FLOATS)
        self._passed_over |= {f"{module}.{layout.input_scale}"} & self._unused

        def read(rows: range, columns: range) -> Matrix:
            stored = scale.read(...).float().reshape(())
            factor = 1 / stored if layout.divides else stored
            if not 0 <= factor < torch.inf:
                raise ModelError(f"tensor {scale_name} is {stored.item()}, which is not a usable scale")
            group_scales = groups.read(_index(rows, columns, GROUP)).view(torch.uint8)
            return NVFP4Tensor(codes.read(_index(rows, columns, 2)), group_scales, factor.repeat(len(rows)))

        return StoredMatrix(f"{module}.{layout.codes}", shape, "nvfp4", read)

    def _take(self, name: str, shapes: list[tuple[int, ...]], dtypes: Collection[str]) -> Entry:
        entry = self.entries.get(name)
        if entry is None:
            raise ModelError(f"tensor {name} is missing from {self.name}")
        if entry.dtype not in dtypes:
            raise ModelError(f"tensor {name} is stored as {entry.dtype}, but its config implies {' or '.join(dtypes)}")
        if entry.shape not in shapes:
            raise ModelError(f"tensor {name} has shape {list(entry.shape)}, but its config implies {list(shapes[0])}")
        self._unused.discard(name)
        return entry


def _index(rows: range, columns: range, columns_per_element: int = 1) -> tuple[slice, slice]:
    return slice(rows.start, rows.stop), slice(
        columns.start // columns_per_element, columns.stop // columns_per_element
    )


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
