"""Nemotron-Labs-Diffusion: Ministral 3's layers, which run both causally and over a block of masks."""

from dataclasses import replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.modes import ThreeModes
from unmask.errors import ModelError
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.drafting import DraftingTransformer
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Names, Shape, Transformer

NAMES = Names(
    embedding="encoder.embed_tokens", final_norm="encoder.norm", head="diffusion_head", layer="encoder.layers.{}"
)
DEFAULTS = SamplingParams(mode="diffusion", max_tokens=128, commit="threshold", threshold=0.9, temperature=0.0)


def build(folder: ModelFolder, load: Loader, draft_adapter: Adapter | None = None) -> Model:
    config = folder.config
    config.require(sliding_window=None)
    if config.get("dlm_paradigm", "bidirectional") not in ("bidirectional", "block_diff", "autoregressive"):
        raise ModelError(f"dlm_paradigm={config['dlm_paradigm']!r} in {config.name} is not supported")
    shape = Shape.read(config, names=NAMES)
    shape = replace(shape, query_growth=shape.rope.get("llama_4_scaling_beta", 0.0))
    return DraftingTransformer(load, shape, draft_adapter) if draft_adapter else Transformer(load, shape)


def scheme(folder: ModelFolder) -> Scheme:
    defaults = SamplingParams(block_size=folder.config.size("block_size", 32)).over(DEFAULTS)
    return ThreeModes(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=folder.stop_ids(),
        mask_id=mask_id(folder),
        raw_confidence=True,
    )


FAMILIES = [Family("nemotron_labs_diffusion", ("NemotronLabsDiffusionModel",), build, scheme, build_drafting=build)]
