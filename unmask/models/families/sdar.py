"""SDAR and SDAR-MoE: Qwen3's and Qwen3-MoE's layers, trained for block diffusion. I-DLM has SDAR's model type."""

import logging
import re
from dataclasses import replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.block import BlockDiffusion
from unmask.errors import ModelError
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families import idlm
from unmask.models.families.llama import qwen3
from unmask.models.layers import FeedForward, MixtureOfExperts, softmax_routing
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer

logger = logging.getLogger(__name__)

DEFAULTS = SamplingParams(commit="threshold", threshold=0.85, temperature=1.0)
BLOCK_SIZE = 4  # of the published models whose names give none
SIZE_IN_NAME = re.compile(r"[-_]b(4|8|16|32|64)(?![a-z0-9])")  # as in SDAR-8B-Chat-b32


def scheme(folder: ModelFolder) -> Scheme:
    if idlm.is_idlm(folder):
        return idlm.scheme(folder)
    if named := named_block_size(folder):
        logger.warning("The default block_size of %s is %d, from its name", folder.name, named)
    defaults = replace(DEFAULTS, block_size=folder.config.size("block_size", named or BLOCK_SIZE))
    return BlockDiffusion(
        defaults=decoding_defaults(folder, defaults), stop_ids=folder.stop_ids(), mask_id=mask_id(folder, "<|MASK|>")
    )


def named_block_size(folder: ModelFolder) -> int | None:
    """The block size in the model's name, unless config.json gives one."""
    if "block_size" in folder.config or "block_size" in folder.config.section("decoding_defaults"):
        return None
    sizes = sorted({int(size) for name in folder.own_names for size in SIZE_IN_NAME.findall(name)})
    if len(sizes) > 1:
        raise ModelError(f'{folder.name} is named for the block sizes {sizes}; add "block_size" to its config.json')
    return sizes[0] if sizes else None


def build_moe(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    shape = Shape.read(config, qk_norm=True)

    def experts(load: Loader, layer: str, index: int) -> FeedForward | None:
        if index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step", 1):
            return None
        return MixtureOfExperts(load, f"{layer}.mlp", config, shape.activation, softmax_routing(config))

    return Transformer(load, shape, experts)


FAMILIES = [
    Family("sdar", ("SDARForCausalLM",), qwen3, scheme, named_block_size=named_block_size),
    Family("sdar_moe", ("SDARMoeForCausalLM",), build_moe, scheme, named_block_size=named_block_size),
]
