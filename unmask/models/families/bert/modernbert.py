"""ModernBERT's network: a pre-norm encoder with rotary positions, most of whose layers see only nearby tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.models.base import Model, SideInputs
from unmask.models.layers import FULL, SLIDING, Attention, LayerNorm, Linear, activation_named, layer_kinds
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part
from unmask.models.rotary import frequencies, rope_parameters, rotary_table
from unmask.models.unread_keys import follow_transformers, refuse_unread

THETAS = {SLIDING: ("local_rope_theta", 10_000.0), FULL: ("global_rope_theta", 160_000.0)}
WORDS = "model.embeddings.tok_embeddings"


class Layer:
    def __init__(self, load: Loader, config: Config, index: int, rotary: Tensor, window: int) -> None:
        module, hidden, width = f"model.layers.{index}", config.size("hidden_size"), config.size("intermediate_size")
        head_dim, bias = hidden // config.size("num_attention_heads"), config.get("attention_bias", False)
        qkv = [Part(f"{module}.attn.Wqkv", hidden, head_dim, i * hidden, 3 * hidden) for i in range(3)]
        self.attention_norm = _norm(load, f"{module}.attn_norm", config) if index else None
        self.attention = Attention(
            load,
            qkv,
            f"{module}.attn.Wo",
            hidden,
            HeadTransform(rotary),
            qkv_bias=bias,
            out_bias=bias,
            window=window,
            queries_apart=index + 1 == config.size("num_hidden_layers"),
        )
        self.mlp_norm = _norm(load, f"{module}.mlp_norm", config)
        halves = [Part(f"{module}.mlp.Wi", width, 1, i * width, 2 * width) for i in range(2)]
        self.gate_up = load.weight(halves, hidden, "rows")
        self.down = Linear(load, [Part(f"{module}.mlp.Wo", hidden)], width, split="columns")

    def normed(self, x: Tensor) -> Tensor:
        """The attention's input. The first layer has no norm."""
        return self.attention_norm(x) if self.attention_norm else x


class ModernBert(Model):
    read_block = 1

    def __init__(self, load: Loader, config: Config) -> None:
        config.require(mlp_bias=False, is_causal=False, partial_rotary_factor=1.0)
        config.require(head_dim=config.size("hidden_size") // config.size("num_attention_heads"))
        config.require(sliding_window=config.size("local_attention", 128) // 2)  # transformers' other name for it
        config.ignore("position_embedding_type", "layer_norm_eps")  # published, and read by no version of its code
        follow_transformers(config)
        self.kernels = load.kernels
        self.vocab_size, self.hidden_size = vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
        self.context = load.context(config.size("max_position_embeddings"))
        self.activation = activation_named(config.get("hidden_activation", "gelu"))
        self.window = config.size("local_attention", 128) // 2 + 1  # to either side, the row itself included

        self.words = load.table(WORDS, vocab, hidden)
        self.embedding_norm = _norm(load, "model.embeddings.norm", config)
        rotaries = {kind: self._rotary(load, config, kind) for kind in THETAS}
        count, every = config.size("num_hidden_layers"), config.size("global_attn_every_n_layers", 3)
        kinds = enumerate(layer_kinds(config, [SLIDING if index % every else FULL for index in range(count)]))
        self.layers = [Layer(load, config, i, rotaries[kind], self.window * (kind == SLIDING)) for i, kind in kinds]
        self.final_norm = _norm(load, "model.final_norm", config)
        self.kv_shapes = [layer.attention.kv_shape for layer in self.layers]
        self.kv_windows = [0] * len(self.layers)  # every step runs every row, so no page ever leaves a window

        head_bias = config.get("classifier_bias", False)
        self.head_dense = Linear(load, [Part("head.dense", hidden)], hidden, head_bias, quantizable=False)
        self.head_activation = activation_named(config.get("classifier_activation", "gelu"))
        self.head_norm = _norm(load, "head.norm", config)
        self.head = load.head("decoder", WORDS, self.words, config.get("tie_word_embeddings", True))
        biased = config.get("decoder_bias", True)
        self.head_bias = load.tensor("decoder.bias", vocab, dummy=0.0, dtype=torch.float32) if biased else None

    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        return self.run(ids, batch, caches, None)

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        batch, last = self._with_windows(batch), self.layers[-1]
        x = self.embedding_norm(self.kernels.embed(ids, self.words))
        for layer, cache in zip(self.layers[:-1], caches[:-1], strict=True):
            x = self._through(layer, x, batch, cache)
        last.attention.store(last.normed(x), batch, caches[-1])
        return x

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        return self.final_norm(self._through(self.layers[-1], x, self._with_windows(batch), cache, stored=True))

    def _through(self, layer: Layer, x: Tensor, batch: AttentionBatch, cache: KVCache, stored: bool = False) -> Tensor:
        x = layer.attention(layer.normed(x), batch, cache, stored).add_(x)
        return layer.down(self.kernels.gated_linear(layer.mlp_norm(x), layer.gate_up, self.activation)).add_(x)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        super().logits(self.head_norm(self.kernels.activate(self.head_dense(hidden), self.head_activation)), out)
        if self.head_bias is not None:
            out += self.head_bias

    def _with_windows(self, batch: AttentionBatch) -> AttentionBatch:
        """A sliding layer bounds a row's keys on the left, from its anchor, and `hi` bounds them on the right."""
        nearby = replace(batch, hi=batch.hi.minimum(batch.positions + self.window), anchors=batch.positions)
        return replace(batch, sliding=nearby)

    def _rotary(self, load: Loader, config: Config, kind: str) -> Tensor:
        """From the published keys, or from those that transformers 5 saves in their place."""
        given = {
            "rope_scaling": config.section("rope_scaling"),
            "rope_parameters": config.section("rope_parameters").section(kind),
        }
        rope = rope_parameters(Config(config.name, given), config.get(*THETAS[kind]))
        refuse_unread(rope)
        head_dim = self.hidden_size // config.size("num_attention_heads")
        radians, factor = frequencies(rope, head_dim, config.size("max_position_embeddings"))
        return rotary_table(load, radians, self.context, factor)


def _norm(load: Loader, module: str, config: Config) -> LayerNorm:
    eps, bias = config.get("norm_eps", 1e-5), config.get("norm_bias", False)
    return LayerNorm(load, module, config.size("hidden_size"), eps, bias)
