"""Keeps a resumed job's decoding as it began, where the model's name or the device decided it."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from unmask.batch.manifest import Decoding, Manifest
from unmask.engine.config import EngineConfig
from unmask.engine.engine import Engine
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import VARIANT_KEY, family_of, variant_of, variants_of

logger = logging.getLogger(__name__)


def start_engine(config: EngineConfig, resumed: Manifest | None) -> tuple[Engine, Decoding]:
    """An engine for a job, and the decoding for the job to record. `resumed` is the record of a job that has begun."""
    if resumed is None:
        engine = Engine(config)
        return engine, _resolved(engine)
    folder = ModelFolder.find(config.model, config.revision)
    if (decoding := resumed.decoding) is None and (decoding := _before_version_3(folder, config, resumed.model_name)):
        logger.warning("An earlier release began this job, so it goes on with that release's defaults: %s", decoding)
    defaults = {name: value for name, value in decoding.items() if name not in ("variant", "quantize_activations")}
    if config.quantize_activations is None:
        config = replace(config, quantize_activations=decoding.get("quantize_activations", False))
    if not family_of(folder).named_block_size:  # if so, the model is another, and its digest will say that
        defaults.pop("block_size", None)
    if decoding.get("variant") in variants_of(folder):
        config = replace(config, variant=decoding["variant"])
    if defaults:
        config = replace(config, override_generation_config=defaults | dict(config.override_generation_config or {}))
    return Engine(config), decoding


def _resolved(engine: Engine) -> Decoding:
    decoding: Decoding = {"quantize_activations": True} if engine.kernels.quantize_activations else {}
    if variant := variant_of(engine.folder, engine.config.variant, engine.config.adapter):
        decoding["variant"] = variant.name
    if family_of(engine.folder).named_block_size:
        decoding["block_size"] = engine.scheme.defaults.block_size
    return decoding


def _before_version_3(folder: ModelFolder, config: EngineConfig, model_name: str) -> Decoding:
    """How the releases that recorded no decoding ran this model, when it was at `model_name`."""
    family, defaults = family_of(folder), dict[str, Any]()
    if family.model_type in ("sdar", "sdar_moe"):
        defaults["block_size"] = 4
    if family.model_type in ("a2d-qwen2", "a2d-qwen3"):
        defaults["thinking"] = True  # which Qwen's templates take an undefined `enable_thinking` for
    decoding = {
        name: value for name, value in defaults.items() if name not in folder.config.section("decoding_defaults")
    }
    variants = variants_of(folder).values()
    if len(variants) < 2 or config.variant:
        return decoding
    # They took the last match in the adapter's or the model's whole path, and else the first variant.
    path = model_name if folder.on_hub else str(Path(model_name).expanduser().absolute())
    searches = [
        (v.name, v.adapter_pattern or v.pattern, config.adapter if v.adapter_pattern else path) for v in variants
    ]
    found = [
        (match.start(), name)
        for name, pattern, text in searches
        if pattern and text
        for match in re.finditer(pattern, text.lower())
    ]
    return decoding | {"variant": folder.config.get(VARIANT_KEY) or (max(found)[1] if found else searches[0][0])}
