"""Nemotron-Labs-Diffusion: Ministral 3's layers, which run both causally and over a block of masks."""

from unmask.decoders.base import Scheme
from unmask.errors import ModelError
from unmask.models.base import Family, Model
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.rotary import rope_parameters
from unmask.models.transformer import Names, Shape, Transformer

NAMES = Names(
    embedding="encoder.embed_tokens", final_norm="encoder.norm", head="diffusion_head", layer="encoder.layers.{}"
)


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    config.require(sliding_window=None)
    beta = rope_parameters(config).get("llama_4_scaling_beta", 0.0)
    return Transformer(load, Shape.read(config, names=NAMES, query_growth=beta))


def scheme(folder: ModelFolder) -> Scheme:
    raise ModelError(f"{folder.name} is a Nemotron-Labs-Diffusion model, whose ways of decoding are not supported")


FAMILIES = [Family("nemotron_labs_diffusion", ("NemotronLabsDiffusionModel",), build, scheme)]
