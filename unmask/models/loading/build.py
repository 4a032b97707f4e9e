"""Builds a model twice: on the meta device, to check and weigh it, and then for real."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from unmask.errors import ParameterError
from unmask.kernels.formats import format_named
from unmask.kernels.formats.base import WeightFormat
from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.kernels.reference import PlainWeight, ReferenceKernels
from unmask.kernels.select import DTYPES
from unmask.models.base import Model
from unmask.models.loading.adapter import Adapter, Merged, find_adapter
from unmask.models.loading.checkpoint import Checkpoint, declared_layout, open_entries, rounds_the_rest
from unmask.models.loading.folder import INDEX, WEIGHTS, ModelFolder
from unmask.models.loading.loader import Loader, Part, Shard, Split
from unmask.models.loading.record import LoadRecord, RecordingLoader, model_tensors
from unmask.models.loading.source import DummySource, Source
from unmask.models.registry import family_of, variant_of
from unmask.models.unread_keys import refuse_unread

PUBLISHED_DRAFT_ADAPTER = "linear_spec_lora"  # Nemotron's subfolder. Nothing in its files says what it is for
META = torch.device("meta")

L = TypeVar("L", bound=Loader)

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LoadOptions:
    dummy: bool = False
    quantization: str | None = None  # the format to quantize to while loading
    max_model_len: int | None = None
    shard: Shard = field(default_factory=Shard)
    adapter: ModelFolder | None = None  # merged into the weights
    draft_adapter: ModelFolder | None = None  # kept beside them
    variant: str | None = None  # the one that was asked for


def find_adapters(folder: ModelFolder, merged: str | None, draft: str | None) -> list[ModelFolder | None]:
    """The adapter to merge and the one to draft with, from their names."""
    if draft is not None and not family_of(folder).build_drafting:
        raise ParameterError("draft_adapter", f"draft_adapter cannot be honoured: {folder.name} does not draft")
    adapter, draft_adapter = (None if name is None else find_adapter(name) for name in (merged, draft))
    if adapter and any(Path(name).name == PUBLISHED_DRAFT_ADAPTER for name in adapter.own_names):
        message = f"{merged} is for drafting alone, and merging it would change every answer; give it as draft_adapter"
        raise ParameterError("adapter", message)
    return [adapter, draft_adapter]


class _AsStored(ReferenceKernels):
    """Makes weights in their stored type, which is the room that they take in the CPU backend."""

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        return PlainWeight(shape, storage, self.device)


class _Unread(Loader):
    """A loader that makes real tensors of the right shapes, and reads none of their values."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reads = False

    def tensor(self, name: str, *shape: int, **options: Any) -> Tensor:
        return _made_up(super().tensor(name, *shape, **options))

    def bias(self, parts: Sequence[Part], split: Split = None) -> Tensor:
        return _made_up(super().bias(parts, split))


def _made_up(tensor: Tensor) -> Tensor:
    """Fills a vector with small random values. Large norm weights would magnify rounding errors in attention."""
    if tensor.is_meta:
        return tensor
    return tensor.uniform_(0.2, 0.5, generator=torch.Generator(tensor.device).manual_seed(0))


def open_source(folder: ModelFolder, options: LoadOptions, device: torch.device) -> Source:
    layout = declared_layout(folder)
    if options.dummy:
        stored = folder.config.get("dtype", folder.config.get("torch_dtype", "float32"))
        source: Source = DummySource(DTYPES.get(stored, torch.float32), device)
    else:
        source = Checkpoint(folder.name, open_entries(folder), layout, device)
    return Merged(source, Adapter(options.adapter), device) if options.adapter else source


def dry_run(folder: ModelFolder, source: Source, options: LoadOptions, kernels: Kernels | None = None) -> Loader:
    """Checks every tensor without reading one. The loader's `nbytes` is their size in `kernels`, or else as stored."""
    return outline(folder, source, options, kernels)[1]


def outline(folder: ModelFolder, source: Source, options: LoadOptions, kernels: Kernels | None) -> tuple[Model, Loader]:
    """`dry_run`, with the model that it built on the meta device."""
    if kernels and (format := _format(folder, options)):
        kernels.require(format)
    elif kernels and kernels.quantize_activations:
        message = f"quantize_activations needs quantized weights, and {folder.name} has none; set quantization too"
        raise ParameterError("quantize_activations", message)
    load = _loader(folder, source, _weighing(kernels), options, Loader)
    model = _build(folder, load, options)
    refuse_unread(folder.config)
    source.check_all_used()
    if kernels:
        for name in sorted(load.formats):  # the head may have a format of its own
            kernels.require(format_named(name))
    return model, load


def _weighing(kernels: Kernels | None) -> Kernels:
    """A backend on the meta device, whose weights take the room that they would in `kernels`."""
    if kernels is None:
        return _AsStored(META, torch.float32)
    if kernels.name == "cpu":
        return _AsStored(META, kernels.dtype).configure(kv_cache_dtype=kernels.kv_cache_dtype)
    meta = copy(kernels)
    meta.device = META
    return meta


def load_model(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    """Checks the checkpoint, and then reads it."""
    dry_run(folder, open_source(folder, options, kernels.device), options, kernels)
    return read_model(folder, kernels, options)


def read_model(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    """Reads the weights, for a caller that has done the `dry_run` itself."""
    source = open_source(folder, options, kernels.device)
    adapter = source.adapter if isinstance(source, Merged) else None
    draft_adapter = Adapter(options.draft_adapter) if options.draft_adapter else None
    for each in filter(None, (adapter, draft_adapter)):
        each.keep_in_memory()
    construct = _constructor(folder, options.variant, draft_adapter)
    load = _loader(folder, source, kernels, options, RecordingLoader)
    model = construct(load)
    tensors = model_tensors(model, load)
    model.load_record = LoadRecord(
        construct=construct,
        new_loader=lambda source, kind: _loader(folder, source, kernels, options, kind),
        folder=folder,
        kernels=kernels,
        names=source.names,
        adapter=adapter,
        weights=load.weights,
        values=load.values(tensors),
        tensors=tensors,
        tied=load.tied_heads,
        shared_heads=load.shared_heads,
    )
    if options.quantization and (layout := declared_layout(folder)) and options.quantization not in layout.storage:
        load.warnings.add(f"quantization={options.quantization!r} has no effect: the checkpoint is {layout.storage}")
    if not options.dummy and (folder.path / WEIGHTS).is_file() and (folder.path / INDEX).exists():
        load.warnings.add(f"{folder.name} has both {WEIGHTS} and {INDEX}; as in transformers, the index is ignored")
    for warning in sorted(load.warnings) if options.shard.rank == 0 else ():
        logger.warning("%s", warning)
    return model


def build_unread(folder: ModelFolder, kernels: Kernels, options: LoadOptions) -> Model:
    """Builds the model without reading its weights, to try out the kernels at its real shapes and types."""
    source = open_source(folder, options, kernels.device)
    return _build(folder, _loader(folder, source, kernels, options, _Unread), options)


def _build(folder: ModelFolder, load: Loader, options: LoadOptions) -> Model:
    draft_adapter = Adapter(options.draft_adapter) if options.draft_adapter else None
    return _constructor(folder, options.variant, draft_adapter)(load)


def _constructor(folder: ModelFolder, variant: str | None, draft_adapter: Adapter | None) -> Callable[[Loader], Model]:
    family = family_of(folder)
    if draft_adapter and (build_drafting := family.build_drafting):
        return lambda load: build_drafting(folder, load, draft_adapter)
    chosen = variant_of(folder, variant)
    return partial(chosen.build if chosen and chosen.build else family.build, folder)


def _format(folder: ModelFolder, options: LoadOptions) -> WeightFormat | None:
    """The format of the loaded weights: a quantized checkpoint's own, or else the one that was asked for."""
    layout = declared_layout(folder)
    name = layout.storage if layout else options.quantization
    return format_named(name) if name else None


def _loader(folder: ModelFolder, source: Source, kernels: Kernels, options: LoadOptions, kind: type[L]) -> L:
    # Dummy weights follow a quantized checkpoint's config.
    rounds = options.dummy or not declared_layout(folder) or rounds_the_rest(folder)
    return kind(source, kernels, _format(folder, options) if rounds else None, options.max_model_len, options.shard)
