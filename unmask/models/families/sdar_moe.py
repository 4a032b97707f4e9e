"""SDAR-MoE: Qwen3-MoE's layers, decoded as SDAR."""

from unmask.models.base import Family, Model
from unmask.models.families.sdar import named_block_size, scheme
from unmask.models.layers import FeedForward, MixtureOfExperts, softmax_routing
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer


def build(folder: ModelFolder, load: Loader) -> Model:
    config = folder.config
    shape = Shape.read(config, qk_norm=True)

    def experts(load: Loader, layer: str, index: int) -> FeedForward | None:
        if index in config.get("mlp_only_layers", []) or (index + 1) % config.size("decoder_sparse_step", 1):
            return None
        return MixtureOfExperts(load, f"{layer}.mlp", config, shape.activation, softmax_routing(config))

    return Transformer(load, shape, experts)


FAMILIES = [Family("sdar_moe", ("SDARMoeForCausalLM",), build, scheme, named_block_size=named_block_size)]
