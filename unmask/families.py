"""The names from which another package builds a model family. docs/families.md is their reference."""

from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.block import BlockDiffusion
from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.models.base import Family, Model, Variant
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.layers import Attention, GatedMLP, LayerNorm, Linear, activation_named
from unmask.models.loading.folder import Config, ModelFolder
from unmask.models.loading.loader import Loader, Part
from unmask.models.registry import register_family
from unmask.models.rotary import rope_parameters
from unmask.models.transformer import Names, Shape, Transformer

__all__ = [
    "Attention",
    "AttentionBatch",
    "Autoregressive",
    "Bidirectional",
    "BlockDiffusion",
    "Config",
    "Family",
    "GatedMLP",
    "HeadTransform",
    "KVCache",
    "LayerNorm",
    "Linear",
    "Loader",
    "Model",
    "ModelFolder",
    "Names",
    "Part",
    "Scheme",
    "Shape",
    "Transformer",
    "Variant",
    "activation_named",
    "decoding_defaults",
    "mask_id",
    "register_family",
    "rope_parameters",
]
