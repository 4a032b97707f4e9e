"""Reads safetensors checkpoints, sharded or not and quantized or not, and accounts for every tensor in them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.formats import all_formats
from unmask.kernels.formats.base import CheckpointLayout, QuantizedTensor
from unmask.kernels.formats.layouts import COMPRESSED_TENSORS, weight_schemes
from unmask.kernels.interface import Matrix
from unmask.models.loading.damage import WeightsFile
from unmask.models.loading.folder import INDEX, WEIGHTS, Config, ModelFolder
from unmask.models.loading.source import Source, StoredMatrix

logger = logging.getLogger(__name__)

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
QUANTIZED = ("F8_E4M3", "F8_E5M2", "I8", "U8")
# Tensors that change no result here: buffers computed from the config, and what other engines use for 8-bit attention.
REDUNDANT = (
    *("rotary_emb.inv_freq", "embeddings.position_ids"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".prob_output_scale"),
    *(".q_zero_point", ".k_zero_point", ".v_zero_point", ".k_proj.k_bias", ".v_proj.v_bias"),
)
# What transformers appends to the name of a stack of FP8 experts, and the suffix of the same tensor in a lone module.
STACKED = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale"}
LFS_POINTER = b"version https://git-lfs"
FORMAT_KEY = "unmask_format"
# Of the checkpoints that `unmask quantize` writes. From 2 on, loading rounds a head that had to be stored unquantized.
FORMAT_VERSION = 2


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


class Checkpoint(Source):
    def __init__(
        self, name: str, entries: dict[str, Entry], layout: CheckpointLayout | None, device: torch.device
    ) -> None:
        super().__init__(device)
        self.name, self.names = name, frozenset(entries)
        self.entries = entries
        self._layout = layout
        self._unused = set(entries)
        self._passed_over: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.entries

    def stored_as(self, name: str, *dtypes: str) -> bool:
        return self.has(name) and self.entries[name].dtype in dtypes

    def tensor(self, name: str, shape: tuple[int, ...], dummy: float | None) -> Callable[[], Tensor]:
        module = name.removesuffix(".weight")
        if len(shape) == 2 and module != name and self._layout and self._layout.holds(self, module):
            matrix = self.matrix(module, shape)  # the scheme covers a module that runs unquantized here
            return lambda: torch.cat([p.dequantize() for p in matrix.pieces() if isinstance(p, QuantizedTensor)])
        entry = self.take(name, [shape])
        return lambda: entry.read(...)

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        name, layout = f"{module}.weight", self._layout
        if layout and layout.holds(self, module):
            self._passed_over |= {f"{module}.{suffix}" for suffix in layout.unused} & self._unused
            return StoredMatrix(name, shape, layout.storage, layout.open(self, module, shape))
        entry = self.take(name, [shape])
        return StoredMatrix(name, shape, FLOATS[entry.dtype], entry.piece)

    def stacked(self, name: str, shape: tuple[int, int, int], expert: int, rows: range) -> StoredMatrix:
        module, entries = f"{name}[{expert}]", {}
        for ending, suffix in STACKED.items():
            if not ending or (self._layout and self.has(name + ending)):
                stack = self.entries.get(name + ending)
                one = stack.shape[1:] if stack and ending else shape[1:]  # the layout checks a scale's shape
                stack = self.take(name + ending, [(shape[0], *one)], [stack.dtype] if stack else FLOATS)
                entries[f"{module}.{suffix}"] = stack.at(expert)
        whole = Checkpoint(self.name, entries, self._layout, self._device).matrix(module, shape[1:])

        def read(own: range, columns: range) -> Matrix:
            return whole.read(rows[own.start : own.stop], columns)

        return StoredMatrix(name, (len(rows), shape[2]), whole.storage, read)

    def unknown(self) -> set[str]:
        """The tensors that nothing has asked for, apart from those that are known to change no result."""
        return {name for name in self._unused - self._passed_over if not name.endswith(REDUNDANT)}

    def check_all_used(self) -> None:
        if unused := self.unknown():
            raise ModelError(f"{self.name} has tensors that its config.json does not account for: {some_of(unused)}")
        if redundant := self._passed_over | self._unused:
            logger.warning("%s has tensors that this engine has no need of: %s", self.name, some_of(redundant))

    def take(self, name: str, shapes: list[tuple[int, ...]], dtypes: Collection[str] = FLOATS) -> Entry:
        """Checks a tensor against the shapes and types that it may have, and marks it as used."""
        entry = self.entries.get(name)
        if entry is None:
            raise ModelError(f"tensor {name} is missing from {self.name}")
        if entry.dtype in QUANTIZED and not self._layout:
            raise ModelError(
                f"tensor {name} is stored as {entry.dtype}, but no quantization_config declares its scheme"
            )
        if entry.dtype not in dtypes:
            raise ModelError(f"tensor {name} is stored as {entry.dtype}, but its config implies {' or '.join(dtypes)}")
        if entry.shape not in shapes:
            raise ModelError(f"tensor {name} has shape {list(entry.shape)}, but its config implies {list(shapes[0])}")
        self._unused.discard(name)
        return entry


def some_of(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def rounds_the_rest(folder: ModelFolder) -> bool:
    """Whether loading must quantize what `unmask quantize` had to store unquantized, such as a tied head."""
    return folder.config.section("quantization_config").get(FORMAT_KEY) == FORMAT_VERSION


def declared_layout(folder: ModelFolder) -> CheckpointLayout | None:
    """How the folder stores its quantized weights, or None if it has none. An unknown scheme is refused."""
    declared = _declaration(folder.config)
    modelopt = folder.read("hf_quant_config.json").section("quantization")
    if not declared and not modelopt:
        return None
    if (version := declared.get(FORMAT_KEY, FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        raise ModelError(
            f"{folder.name} is in quantized format {version}; upgrade unmask, which reads up to {FORMAT_VERSION}"
        )
    method = declared.get("quant_method", "modelopt" if modelopt or "quant_algo" in declared else "unnamed")
    if method == COMPRESSED_TENSORS and declared.get("format", "dense") == "dense" and not weight_schemes(declared):
        return None  # it is only about the KV cache, or about zeros that are stored like any other value
    settings = (modelopt or declared.section("quantization") or declared) if method == "modelopt" else declared
    for format in all_formats().values():
        if layout := format.detect(method, settings):
            return layout
    name = f"{method} {settings.get('quant_algo') or settings.get('format') or ''}".rstrip()
    raise ModelError(
        f"{folder.name} is quantized as {name}, which is not supported; use an unquantized checkpoint, or one in "
        + " or ".join(all_formats())
    )


def _declaration(config: Config) -> Config:
    """The config's quantization settings, wherever vLLM would find them. `compression_config` is an older key."""
    older = config.section("compression_config")
    if "config_groups" in older:
        older.setdefault("quant_method", COMPRESSED_TENSORS)
    places = config.section("quantization_config"), config.section("text_config").section("quantization_config")
    return next(filter(None, places), older if "quant_method" in older else places[0])
