"""Builds a model: as an outline on the meta device, to check and weigh it, or with its weights."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from unmask.config.engine import EngineConfig
from unmask.errors import ModelError, ParameterError
from unmask.kernels.formats import format_named
from unmask.kernels.interface import Kernels, Storage, Weight
from unmask.kernels.reference import PlainWeight, ReferenceKernels
from unmask.kernels.select import DTYPES
from unmask.models.base import Model
from unmask.models.loading.adapter import Adapter, find_adapter
from unmask.models.loading.checkpoint import Checkpoint, DummyCheckpoint
from unmask.models.loading.files import open_entries, some_of
from unmask.models.loading.folder import INDEX, WEIGHTS, ModelFolder
from unmask.models.loading.layouts import FORMAT_KEY, FORMAT_VERSION, declared_layout
from unmask.models.loading.loader import Loader, Shard
from unmask.models.loading.record import LoadRecord
from unmask.models.registry import family_of, variant_of
from unmask.models.unread_keys import refuse_unread

PUBLISHED_DRAFT_ADAPTER = "linear_spec_lora"  # Nemotron's subfolder. Nothing in its files says what it is for
META = torch.device("meta")

L = TypeVar("L", bound=Loader)

logger = logging.getLogger(__name__)


def find_model(config: EngineConfig) -> ModelFolder:
    """The folder of the config's model, with those of its adapters."""
    folder = ModelFolder.find(config.model, config.revision)
    if config.draft_adapter is not None and not family_of(folder).build_drafting:
        raise ParameterError("draft_adapter", f"draft_adapter cannot be honoured: {folder.name} does not draft")
    adapter, draft = (None if name is None else find_adapter(name) for name in (config.adapter, config.draft_adapter))
    if adapter and any(Path(name).name == PUBLISHED_DRAFT_ADAPTER for name in adapter.own_names):
        reason = "is for drafting alone, and merging it would change every answer"
        raise ParameterError("adapter", f"{config.adapter} {reason}; give it as draft_adapter")
    return replace(folder, dummy=config.load_format == "dummy", adapter=adapter, draft_adapter=draft)


class _AsStored(ReferenceKernels):
    """Makes weights in their stored type, which is the room that they take in the CPU backend."""

    def new_weight(self, shape: tuple[int, ...], storage: Storage) -> Weight:
        return PlainWeight(shape, storage, self.device)


def open_source(folder: ModelFolder, config: EngineConfig, device: torch.device) -> Checkpoint:
    layout = declared_layout(folder)
    if config.load_format != "dummy":
        return Checkpoint(folder.name, open_entries(folder), layout, device)
    stored = folder.config.get("dtype", folder.config.get("torch_dtype", "float32"))
    return DummyCheckpoint(DTYPES.get(stored, torch.float32), device)


def outline(folder: ModelFolder, config: EngineConfig, kernels: Kernels | None = None) -> tuple[Model, Loader]:
    """Checks every tensor without reading one. The loader's `nbytes` is their size in `kernels`, or else as stored."""
    if kernels is None:
        return build_unread(folder, _AsStored(META, torch.float32), config)
    if kernels.quantize_activations and not (config.quantization or declared_layout(folder)):
        message = f"quantize_activations needs quantized weights, and {folder.name} has none; set quantization too"
        raise ParameterError("quantize_activations", message)
    as_stored = _AsStored(META, kernels.dtype).configure(kv_cache_dtype=kernels.kv_cache_dtype)
    return build_unread(folder, as_stored if kernels.name == "cpu" else kernels.on_meta(), config)


def build_unread(folder: ModelFolder, kernels: Kernels, config: EngineConfig) -> tuple[Model, Loader]:
    """Builds the model at its real shapes and types, without reading its weights."""
    load, construct = _prepare(Loader, folder, kernels, config)
    return _checked(construct(load), load, folder), load


def load_model(folder: ModelFolder, kernels: Kernels, config: EngineConfig, shard: Shard | None = None) -> Model:
    """Reads the weights. Call `outline` first, so that a checkpoint that does not fit is refused at once."""
    load, construct = _prepare(LoadRecord, folder, kernels, config, shard)
    model = _checked(construct(load), load, folder)
    if unused := load.source.unused:
        load.warnings.add(f"{folder.name} has tensors that this engine has no need of: {some_of(unused)}")
    if config.quantization and (layout := declared_layout(folder)) and config.quantization not in layout.storage:
        load.warnings.add(f"quantization={config.quantization!r} has no effect: the checkpoint is {layout.storage}")
    if load.names and (folder.path / WEIGHTS).is_file() and (folder.path / INDEX).exists():
        load.warnings.add(f"{folder.name} has both {WEIGHTS} and {INDEX}; as in transformers, the index is ignored")
    for warning in sorted(load.warnings) if load.shard.rank == 0 else ():
        logger.warning("%s", warning)
    load.finish(model, construct, folder)
    model.load_record = load
    return model


def _prepare(
    kind: type[L], folder: ModelFolder, kernels: Kernels, config: EngineConfig, shard: Shard | None = None
) -> tuple[L, Callable[[Loader], Model]]:
    """A loader, and the model's constructor. By default the shard has the first rank's shapes, and sums nothing."""
    source, reads = open_source(folder, config, kernels.device), kind is LoadRecord
    adapter, draft = (Adapter(each, reads) if each else None for each in (folder.adapter, folder.draft_adapter))
    name, shard = _format_to_round_to(folder, config), shard or Shard(0, config.tensor_parallel_size)
    load = kind(source, kernels, format_named(name) if name else None, config.max_model_len, shard, adapter, reads)
    family = family_of(folder)
    if draft and (build_drafting := family.build_drafting):
        return load, lambda load: build_drafting(folder, load, draft)
    variant = variant_of(folder, config.variant)
    return load, partial(variant.build if variant and variant.build else family.build, folder)


def _format_to_round_to(folder: ModelFolder, config: EngineConfig) -> str | None:
    """A quantized checkpoint loads as it is, unless `unmask quantize` left a head for loading to round."""
    if not (layout := declared_layout(folder)):
        return config.quantization
    is_own_copy = folder.config.section("quantization_config").get(FORMAT_KEY) == FORMAT_VERSION
    return layout.storage if is_own_copy or config.load_format == "dummy" else None


def _checked(model: Model, load: Loader, folder: ModelFolder) -> Model:
    """Refuses a model that has left out a key of its config, or a tensor."""
    refuse_unread(folder.config)
    if unknown := load.source.unknown():
        raise ModelError(f"{folder.name} has tensors that its config.json does not account for: {some_of(unknown)}")
    if load.adapter:
        load.adapter.check_all_used("a linear layer that it has")
    return model
