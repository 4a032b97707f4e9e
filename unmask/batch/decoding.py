"""Makes a resumed job decode as it began, even if a new model name or device would now give other defaults."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from unmask.batch.output.manifest import Decoding, Manifest
from unmask.config.engine import EngineConfig
from unmask.engine.engine import Engine
from unmask.errors import ParameterError
from unmask.models.families.idlm import is_idlm
from unmask.models.loading.folder import ModelFolder
from unmask.models.registry import VARIANT_KEY, family_of, variant_of, variants_of

logger = logging.getLogger(__name__)


def start_engine(
    config: EngineConfig, resumed: Manifest | None, start: Callable[[EngineConfig], Engine] = Engine
) -> tuple[Engine, Decoding]:
    """Starts a job's engine, and returns it with the decoding to record. `resumed` is None for a new job."""
    if resumed is None:
        engine = start(config)
        return engine, _resolved(engine)
    folder = ModelFolder.find(config.model, config.revision)
    decoding = resumed.decoding
    if decoding is None:
        decoding = _before_version_3(folder, config, resumed.model_name)
        if decoding:
            logger.warning("An earlier release began this job, so it keeps that release's defaults: %s", decoding)
    if config.quantize_activations is None:
        config = replace(config, quantize_activations=decoding.get("quantize_activations", False))
    # Skip recorded values that this model cannot take. It is then another model, which the job refuses by its digest.
    defaults = {name: value for name, value in decoding.items() if name not in ("variant", "quantize_activations")}
    if not family_of(folder).named_block_size:
        defaults.pop("block_size", None)
    if decoding.get("variant", "") in variants_of(folder):
        config = replace(config, variant=decoding["variant"])
    if defaults:
        config = replace(config, override_generation_config=defaults | dict(config.override_generation_config or {}))
    engine = start(config)
    # A job may give up its FP8 activations only on a device that cannot multiply them. Elsewhere it is a change.
    if decoding.get("quantize_activations") and engine.kernels.multiplies_fp8:
        decoding = decoding | {"quantize_activations": engine.kernels.quantize_activations}
    return engine, decoding


def _resolved(engine: Engine) -> Decoding:
    """The choices that the model's name or the device made for this engine."""
    decoding: Decoding = {"quantize_activations": True} if engine.kernels.quantize_activations else {}
    if variant := variant_of(engine.folder, engine.config.variant, engine.config.adapter):
        decoding["variant"] = variant.name
    if family_of(engine.folder).named_block_size:
        decoding["block_size"] = engine.scheme.defaults.block_size
    return decoding


def _before_version_3(folder: ModelFolder, config: EngineConfig, model_name: str) -> Decoding:
    """The decoding of a job that recorded none: what its release chose for a model named `model_name`."""
    model_type, own_defaults = family_of(folder).model_type, folder.config.section("decoding_defaults")
    if model_type == "sdar" and is_idlm(folder):
        cause = "an earlier release began this job, and decoded I-DLM wrongly, as SDAR"
        raise ParameterError("output", f"{cause}. Give another --output, or delete it to start over")
    decoding: Decoding = {}
    if model_type in ("sdar", "sdar_moe") and "block_size" not in own_defaults:
        decoding["block_size"] = 4
    if model_type in ("a2d-qwen2", "a2d-qwen3") and "thinking" not in own_defaults:
        decoding["thinking"] = True  # `enable_thinking` was undefined, which Qwen's templates take for true
    if len(variants_of(folder)) > 1 and not config.variant:
        decoding["variant"] = folder.config.get(VARIANT_KEY) or _guessed_variant(folder, model_name, config.adapter)
    return decoding


def _guessed_variant(folder: ModelFolder, model_name: str, adapter: str | None) -> str:
    """The variant that those releases chose: the last match in the adapter's or model's path, or else the first."""
    path = model_name if folder.on_hub else str(Path(model_name).expanduser().absolute())
    variants, found = variants_of(folder), []
    variants.pop("dmax", None)  # they did not have it
    for name, variant in variants.items():
        for pattern, text in ((variant.adapter_pattern, adapter), (variant.pattern, path)):
            if pattern and text:
                found += [(match.start(), name) for match in re.finditer(pattern, text.lower())]
    return max(found)[1] if found else next(iter(variants))
