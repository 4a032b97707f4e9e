"""Builds a model twice: on the meta device, to check and weigh it, and then for real."""

import gc
from dataclasses import dataclass, field

import torch

from unmask.errors import ModelError, ParameterError
from unmask.kernels.formats import DEFAULT_FORMAT, format_named
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.kernels.memory import free_memory
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.select import DTYPES
from unmask.kernels.weights import PlainWeight
from unmask.models.base import Model
from unmask.models.loading.checkpoint import Checkpoint, open_entries
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader, Shard
from unmask.models.loading.quantization import declared_layout, rounds_the_rest
from unmask.models.loading.source import DummySource, Source
from unmask.models.registry import family_of


@dataclass(frozen=True, slots=True)
class LoadOptions:
    dummy: bool = False
    quantization: str | None = None  # the format to quantize to while loading
    max_model_len: int | None = None
    shard: Shard = field(default_factory=Shard)


class _AsStored(ReferenceKernels):
    """For weighing a model as the CPU backend holds it."""

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        return PlainWeight(shape, storage, self.device)


def open_source(folder: ModelFolder, options: LoadOptions, device: torch.device) -> Source:
    layout = declared_layout(folder)
    if options.dummy:
        stored = folder.config.get("dtype", folder.config.get("torch_dtype", "float32"))
        return DummySource(DTYPES.get(stored, torch.float32), device)
    return Checkpoint(folder.name, open_entries(folder), layout, device)


def dry_run(folder: ModelFolder, source: Source, options: LoadOptions, kernels: Kernels | None = None) -> Loader:
    """Checks every tensor without reading one. The loader knows the bytes that `kernels` would hold, or as stored."""
    if kernels and (format := _format(folder, options)):
        kernels.require(format)
    elif kernels and kernels.quantize_activations:
        message = f"quantize_activations needs quantized weights, and {folder.name} has none; set quantization too"
        raise ParameterError("quantize_activations", message)
    kind = _AsStored if kernels is None or kernels.name == "cpu" else ReferenceKernels
    load = _loader(folder, source, kind(torch.device("meta"), kernels.dtype if kernels else torch.float32), options)
    family_of(folder).build(folder, load)
    source.check_all_used()
    if kernels:
        for name in sorted(load.formats):  # the head may have a format of its own
            kernels.require(format_named(name))
    return load


def load_model(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    family = family_of(folder)
    if kernels.device.type == "cuda":  # a dropped engine's memory counts as free only after both
        gc.collect()
        torch.cuda.empty_cache()
    source = open_source(folder, options, kernels.device)
    needed, free = dry_run(folder, source, options, kernels).nbytes, free_memory(kernels.device)
    if needed > free:
        cure = "" if _format(folder, options) else f"; quantization={DEFAULT_FORMAT!r} makes them smaller"
        raise ModelError(
            f"{folder.name} needs {needed / 1e9:.1f} GB for its weights, and {kernels.device} has {free / 1e9:.1f} GB "
            f"free{cure}"
        )
    return family.build(folder, _loader(folder, source, kernels, options))


def _format(folder: ModelFolder, options: LoadOptions) -> WeightFormat | None:
    """That of the loaded weights. A quantized checkpoint is loaded as it is."""
    layout = declared_layout(folder)
    name = layout.storage if layout else DEFAULT_FORMAT if options.quantization is True else options.quantization
    return format_named(name) if name else None


def _loader(folder: ModelFolder, source: Source, kernels: Kernels, options: LoadOptions) -> Loader:
    # Dummy weights follow a quantized checkpoint's config.
    rounds = options.dummy or not declared_layout(folder) or rounds_the_rest(folder)
    return Loader(source, kernels, _format(folder, options) if rounds else None, options.max_model_len, options.shard)
