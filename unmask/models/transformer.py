"""The pre-norm transformer that Llama, Qwen and the diffusion models trained from them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Activation, AttentionBatch, HeadTransform, KVCache, Rows
from unmask.models.base import Model, SideInputs
from unmask.models.layers import FULL, SLIDING, Attention, FeedForward, GatedMLP, activation_named, rows_mixed_by
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part
from unmask.models.rotary import frequencies, query_scales, rope_parameters, rotary_table
from unmask.models.unread_keys import refuse_unread


@dataclass(frozen=True, slots=True)
class Names:
    """Module names in a checkpoint; the defaults are Llama's. Those after `layer` are relative to a layer."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, stored fused
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """The sizes and switches of a `Transformer`."""

    vocab_size: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    positions: int
    eps: float
    rope: Config
    rotary_share: float = 1.0  # of a head's dimensions
    query_growth: float = 0.0  # Llama 4's beta, by which queries grow with their position
    activation: Activation = "silu"
    tied: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    windows: Sequence[int] = ()  # per layer; 0 or none is full attention
    slides: bool = False  # whether the family supports `windows`, which only causal attention can
    names: Names = field(default_factory=Names)

    @classmethod
    def read(cls, config: Config, default_theta: float | None = None, **differences: Any) -> "Shape":
        """Reads Llama's config keys, and `differences` replace fields. `rope_theta` is needed without a default."""
        config.require(mlp_bias=False)
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        rope = rope_parameters(config, default_theta)
        values = {
            "vocab_size": config.size("vocab_size"),
            "hidden": hidden,
            "layers": config.size("num_hidden_layers"),
            "heads": heads,
            "kv_heads": config.size("num_key_value_heads", heads),
            "head_dim": config.size("head_dim", hidden // heads),
            "mlp_width": differences.get("mlp_width") or config.size("intermediate_size"),
            "positions": config.size("max_position_embeddings"),
            "eps": config.get("rms_norm_eps", 1e-6),
            "rope": rope,
            "rotary_share": rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)),
            "activation": activation_named(config.get("hidden_act", "silu")),
            "tied": config.get("tie_word_embeddings", False),
            "qkv_bias": config.get("attention_bias", False),
            "out_bias": config.get("attention_bias", False),
            "windows": _windows(config),
        }
        return cls(**values | differences)


def _windows(config: Config) -> list[int]:
    """Each layer's sliding window, from Qwen's config keys. It is empty unless `use_sliding_window` is on."""
    config.ignore("sliding_window", "max_window_layers")
    count, kinds = config.size("num_hidden_layers"), config.get("layer_types", [])
    on = config.get("use_sliding_window", False) and "sliding_window" in config
    known = [FULL, SLIDING] if on else [FULL]
    if any(kind not in known for kind in kinds) or (on and kinds and len(kinds) != count):
        raise ModelError(f"layer_types in {config.name} must be {' or '.join(known)} for each of {count} layers")
    if not on:
        return []
    first = config.get("max_window_layers", 28)
    sliding = [kind == SLIDING for kind in kinds] or [index >= first for index in range(count)]
    return [config.size("sliding_window") * each for each in sliding]


def _without_windows(shape: Shape, context: int) -> Shape:
    """For a family with no sliding layers: drops windows that cover the whole context, and refuses others."""
    if (window := min(filter(None, shape.windows), default=context)) < context:
        raise ModelError(
            f"use_sliding_window=True in {shape.rope.name} is not supported: this family has no sliding layers. "
            f"With max_model_len={window}, the window hides nothing"
        )
    return replace(shape, windows=())


# (the loader, a layer's module name, its index) -> its feed-forward part, or None for the dense MLP
MakeFeedForward = Callable[[Loader, str, int], FeedForward | None]
Attend = Callable[[Rows, AttentionBatch, KVCache], Tensor]  # as an `Attention` is called


class Layer:
    def __init__(
        self,
        load: Loader,
        shape: Shape,
        index: int,
        rotary: Tensor,
        scales: Tensor | None,
        special: MakeFeedForward | None,
    ) -> None:
        names = shape.names
        module = names.layer.format(index)
        norms = [
            load.tensor(f"{module}.{name}.weight", shape.head_dim) if shape.qk_norm else None for name in names.qk_norms
        ]
        self.attention_norm = load.tensor(f"{module}.{names.attention_norm}.weight", shape.hidden)
        self.attention = Attention(
            load,
            _qkv_parts(shape, module),
            f"{module}.{names.attention_out}",
            shape.hidden,
            HeadTransform(rotary, norms[0], norms[1], eps=shape.eps, q_scales=scales),
            qkv_bias=shape.qkv_bias,
            out_bias=shape.out_bias,
            window=shape.windows[index] if shape.windows else 0,
            queries_apart=index + 1 == shape.layers,
        )
        self.mlp_norm = load.tensor(f"{module}.{names.mlp_norm}.weight", shape.hidden)
        mlp = special(load, module, index) if special else None
        self.mlp = mlp or GatedMLP(load, module, shape.hidden, shape.mlp_width, shape.activation, names.mlp)
        # The one weight that reads the MLP's input, so that the norm before it can quantize for it. Experts have none,
        # since their router reads that input too.
        self.mlp_consumer = self.mlp.gate_up if isinstance(self.mlp, GatedMLP) else None


def _qkv_parts(shape: Shape, module: str) -> list[Part]:
    sizes = [heads * shape.head_dim for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    modules = [f"{module}.{name}" for name in shape.names.qkv]
    if len(modules) == 1:
        return [Part(modules[0], rows, shape.head_dim, sum(sizes[:i]), sum(sizes)) for i, rows in enumerate(sizes)]
    return [Part(name, rows, shape.head_dim) for name, rows in zip(modules, sizes, strict=True)]


class Transformer(Model):
    def __init__(self, load: Loader, shape: Shape, feed_forward: MakeFeedForward | None = None) -> None:
        self.kernels = load.kernels
        refuse_unread(shape.rope)
        self.context = load.context(shape.positions)
        shape = shape if shape.slides else _without_windows(shape, self.context)
        self.vocab_size, self.hidden_size, self.eps = shape.vocab_size, shape.hidden, shape.eps
        radians, factor = frequencies(shape.rope, int(shape.head_dim * shape.rotary_share), shape.positions)
        rotary = rotary_table(load, radians, self.context, factor)
        scales = query_scales(shape.rope, shape.query_growth, self.context, load.kernels)
        self.embedding = load.table(shape.names.embedding, shape.vocab_size, shape.hidden)
        self.layers = [Layer(load, shape, index, rotary, scales, feed_forward) for index in range(shape.layers)]
        self.final_norm = load.tensor(f"{shape.names.final_norm}.weight", shape.hidden)
        self.head = load.head(shape.names.head, shape.names.embedding, self.embedding, shape.tied)
        self.kv_shapes = [layer.attention.kv_shape for layer in self.layers]
        self.kv_windows = [layer.attention.window for layer in self.layers]

    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        return self._through([layer.attention for layer in self.layers], self.embed(ids), batch, caches)

    def embed(self, ids: Tensor) -> Tensor:
        return self.kernels.embed(ids, self.embedding)

    @property
    def read_block(self) -> int:  # type: ignore[override]
        """0 for a family that cannot be cut in two: it has its own forward, or its own last attention or MLP."""
        last, has_plain_forward = self.layers[-1], self.forward == MethodType(Transformer.forward, self)
        is_plain = has_plain_forward and type(last.attention) is Attention and last.attention.queries
        return rows_mixed_by(last.mlp) if is_plain else 0

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        return self.to_last_kv([layer.attention for layer in self.layers], self.embed(ids), batch, caches)

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        return self.from_last_kv(partial(self.layers[-1].attention, stored=True), x, batch, cache)

    def to_last_kv(
        self, attentions: Sequence[Attend], residual: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]
    ) -> Tensor:
        """The first part, from the embeddings, with `attentions` in place of the layers' own."""
        x = self._through(attentions[:-1], residual, batch, caches[:-1])
        self.layers[-1].attention.store(x, batch, caches[-1])
        return residual

    def from_last_kv(self, attention: Attend, residual: Tensor, batch: AttentionBatch, cache: KVCache) -> Tensor:
        """The second part, with `attention` in place of the last layer's own."""
        x = self.kernels.rms_norm(residual, self.layers[-1].attention_norm, self.eps)
        return self._after_attention(len(self.layers) - 1, attention(x, batch, cache), residual, batch)

    def _through(
        self, attentions: Sequence[Attend], residual: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]
    ) -> Rows:
        """Runs as many layers as there are `attentions`, and returns their normed output.

        `residual` starts as the embeddings, and each layer adds to it in place.
        """
        x = self.kernels.rms_norm(residual, self.layers[0].attention_norm, self.eps)
        for index, (attention, cache) in enumerate(zip(attentions, caches, strict=True)):
            x = self._after_attention(index, attention(x, batch, cache), residual, batch)
        return x

    def _after_attention(self, index: int, attended: Tensor, residual: Tensor, batch: AttentionBatch) -> Rows:
        """The rest of a layer, which adds to `residual` in place. It ends with the next layer's norm, or the last."""
        layer, add_and_norm = self.layers[index], self.kernels.add_rms_norm_for
        x = layer.mlp(add_and_norm(attended, residual, layer.mlp_norm, self.eps, layer.mlp_consumer), batch)
        if index + 1 == len(self.layers):
            return add_and_norm(x, residual, self.final_norm, self.eps, None)
        following = self.layers[index + 1]
        return add_and_norm(x, residual, following.attention_norm, self.eps, following.attention.qkv.weight)
