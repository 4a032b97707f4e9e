"""The post-norm encoder and prediction head that BERT and RoBERTa share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.kernels.interface import AttentionBatch, HeadTransform, KVCache
from unmask.models.base import Model, SideInputs
from unmask.models.layers import Attention, LayerNorm, Linear, activation_named
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part
from unmask.models.unread_keys import follow_transformers

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class EncoderNames:
    """Module names in a checkpoint."""

    body: str
    head: str  # it holds `bias` and `decoder`
    head_dense: str
    head_norm: str


class EncoderLayer:
    def __init__(self, load: Loader, module: str, config: Config, is_last: bool) -> None:
        hidden, width = config.size("hidden_size"), config.size("intermediate_size")
        head_dim = hidden // config.size("num_attention_heads")
        qkv = [Part(f"{module}.attention.self.{name}", hidden, head_dim) for name in ("query", "key", "value")]
        out = f"{module}.attention.output"
        self.attention = Attention(
            load, qkv, f"{out}.dense", hidden, HeadTransform(), qkv_bias=True, out_bias=True, queries_apart=is_last
        )
        self.attention_norm = _norm(load, f"{out}.LayerNorm", config)
        self.up = Linear(load, [Part(f"{module}.intermediate.dense", width)], hidden, bias=True, split="rows")
        self.down = Linear(load, [Part(f"{module}.output.dense", hidden)], width, bias=True, split="columns")
        self.mlp_norm = _norm(load, f"{module}.output.LayerNorm", config)


class Encoder(Model):
    read_block = 1

    def __init__(self, load: Loader, config: Config, names: EncoderNames, first_position: int = 0) -> None:
        """`first_position` is the row of the position table that position 0 takes."""
        config.require(position_embedding_type="absolute", is_decoder=False, is_causal=False)
        follow_transformers(config)
        self.kernels = load.kernels
        self.vocab_size, self.hidden_size = vocab, hidden = config.size("vocab_size"), config.size("hidden_size")
        positions = config.size("max_position_embeddings")
        self.context = load.context(positions - first_position)
        self.first_position = first_position
        self.activation = activation_named(config.get("hidden_act", "gelu"))

        embeddings = f"{names.body}.embeddings"
        self.words = load.table(f"{embeddings}.word_embeddings", vocab, hidden)
        self.positions = load.table(f"{embeddings}.position_embeddings", positions, hidden)
        segments = config.size("type_vocab_size", 2)
        self.segment = load.tensor(f"{embeddings}.token_type_embeddings.weight", segments, hidden, dummy=0.0)[0]
        self.embedding_norm = _norm(load, f"{embeddings}.LayerNorm", config)
        depth = config.size("num_hidden_layers")
        self.layers = [
            EncoderLayer(load, f"{names.body}.encoder.layer.{i}", config, i + 1 == depth) for i in range(depth)
        ]
        self.kv_shapes = [layer.attention.kv_shape for layer in self.layers]
        self.kv_windows = [0] * depth

        self.head_dense = Linear(load, [Part(names.head_dense, hidden)], hidden, bias=True, quantizable=False)
        self.head_norm = _norm(load, names.head_norm, config)
        tied = config.get("tie_word_embeddings", True)
        self.head = load.head(f"{names.head}.decoder", f"{embeddings}.word_embeddings", self.words, tied)
        # transformers keeps this bias under two names, and a checkpoint may have either or both.
        biases = [name for name in (f"{names.head}.decoder.bias", f"{names.head}.bias") if load.has(name)]
        bias, *copies = biases or [f"{names.head}.bias"]
        self.head_bias = load.tensor(bias, vocab, dummy=0.0, dtype=torch.float32)

        spare: dict[str, tuple[int, ...]] = dict.fromkeys(copies, (vocab,))
        for module, rows in ((f"{names.body}.pooler.dense", hidden), ("cls.seq_relationship", 2)):
            spare |= {f"{module}.weight": (rows, hidden), f"{module}.bias": (rows,)}
        _drop(load, spare)

    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        return self.run(ids, batch, caches, None)

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        kernels = self.kernels
        placed = kernels.embed(batch.positions + self.first_position, self.positions)
        x = self.embedding_norm(kernels.embed(ids, self.words).add_(self.segment).add_(placed))
        for layer, cache in zip(self.layers[:-1], caches[:-1], strict=True):
            x = self._after_attention(layer, layer.attention(x, batch, cache), x)
        self.layers[-1].attention.store(x, batch, caches[-1])
        return x

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        last = self.layers[-1]
        return self._after_attention(last, last.attention(x, batch, cache, stored=True), x)

    def _after_attention(self, layer: EncoderLayer, attended: Tensor, x: Tensor) -> Tensor:
        x = layer.attention_norm(attended.add_(x))
        return layer.mlp_norm(layer.down(self.kernels.activate(layer.up(x), self.activation)).add_(x))

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        super().logits(self.head_norm(self.kernels.activate(self.head_dense(hidden), self.activation)), out)
        out += self.head_bias


def _norm(load: Loader, module: str, config: Config) -> LayerNorm:
    return LayerNorm(load, module, config.size("hidden_size"), config.get("layer_norm_eps", 1e-12))


def _drop(load: Loader, shapes: dict[str, tuple[int, ...]]) -> None:
    """Marks these tensors as used, where the checkpoint has them, without reading them."""
    present = [name for name in shapes if load.source.has_any_form(name)]
    for name in present:
        load.source.tensor(name, shapes[name], dummy=None)
    if present and load.kernels.device.type == "meta":  # every model is first built there, so this is said once
        logger.warning("Dropping tensors that play no part in predicting tokens: %s", ", ".join(present))
