"""The names from which another package builds a model family. docs/models.md has the guide."""

from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.block import BlockDiffusion
from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.layers import Attention, GatedMLP, Linear
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader, Part
from unmask.models.registry import register_family
from unmask.models.transformer import Names, Shape, Transformer

__all__ = [
    "Attention",
    "AttentionBatch",
    "Autoregressive",
    "Bidirectional",
    "BlockDiffusion",
    "Family",
    "GatedMLP",
    "HeadTransform",
    "KVCache",
    "Linear",
    "Loader",
    "Model",
    "ModelFolder",
    "Names",
    "Part",
    "Scheme",
    "Shape",
    "Transformer",
    "decoding_defaults",
    "mask_id",
    "register_family",
]
