"""Nemotron-Labs-Diffusion: Ministral 3's layers, which run both causally and over a block of masks."""

from unmask.decoders.base import Scheme
from unmask.decoders.modes import ThreeModes
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.rotary import rope_parameters
from unmask.models.transformer import Names, Shape, Transformer
from unmask.sampler.params import SamplingParams

NAMES = Names(
    embedding="encoder.embed_tokens", final_norm="encoder.norm", head="diffusion_head", layer="encoder.layers.{}"
)
DEFAULTS = SamplingParams(mode="diffusion", max_tokens=128, commit="threshold", threshold=0.9, temperature=0.0)


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    config.require(sliding_window=None)
    beta = rope_parameters(config).get("llama_4_scaling_beta", 0.0)
    return Transformer(load, Shape.read(config, names=NAMES, query_growth=beta))


def scheme(folder: ModelFolder) -> Scheme:
    defaults = SamplingParams(block_size=folder.config.size("block_size", 32)).over(DEFAULTS)
    return ThreeModes(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=folder.stop_ids(),
        mask_id=mask_id(folder),
        raw_confidence=True,
    )


FAMILIES = [Family("nemotron_labs_diffusion", ("NemotronLabsDiffusionModel",), build, scheme)]
