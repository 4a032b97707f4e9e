"""DiffusionGemma's network: one stack of Gemma 4 layers, in which each row runs as the encoder or as the decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from unmask.decoders.plan import RowMode
from unmask.errors import ModelError
from unmask.kernels.interface import Activation, AttentionBatch, BranchNorms, HeadTransform, KVCache, Rows, Weight
from unmask.kernels.routing import SoftmaxRouting
from unmask.models.base import Model, SideInputs
from unmask.models.layers import (
    FULL,
    SLIDING,
    Attention,
    Experts,
    GatedMLP,
    Linear,
    activation_named,
    layer_kinds,
    top_k,
)
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part
from unmask.models.rotary import rotary_table, theta_of
from unmask.models.unread_keys import refuse_unread

DECODER = "model.decoder"
ENCODER = "model.encoder.language_model"  # it shares every weight but its layers' scalars


class DiffusionGemma(Model):
    takes_side_inputs = conditions_itself = True
    read_block = 1

    def __init__(self, load: Loader, config: Config, tied: bool) -> None:
        if (bidirectional := config.get("use_bidirectional_attention", "vision")) != "vision":
            raise ModelError(f"use_bidirectional_attention={bidirectional!r} in {config.name} is not supported")
        config.ignore("sliding_window", "global_head_dim", "num_global_key_value_heads")  # if no layer needs them
        self.kernels = load.kernels
        self.context = load.context(config.size("max_position_embeddings"))
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.soft_cap = config.get("final_logit_softcapping", 30.0)
        self.eps = _eps(config)
        self.scale = torch.tensor(self.hidden_size**0.5, dtype=load.kernels.dtype).item()  # rounded, as in training
        usual = [SLIDING if (index + 1) % 6 else FULL for index in range(config.size("num_hidden_layers"))]
        kinds = [*layer_kinds(config, usual)[:-1], FULL]  # transformers makes the last layer a full one
        heads = [_head_shape(config, index, kind) for index, kind in enumerate(kinds)]
        needed = {(kind, size) for kind, (_, size) in zip(kinds, heads, strict=True)}
        rotaries = {(kind, size): _rotary(load, config, kind, size, self.context) for kind, size in needed}
        load.tied[DECODER] = ENCODER
        self.embedding = load.table(f"{DECODER}.embed_tokens", self.vocab_size, self.hidden_size)
        self.conditioning = SelfConditioning(load, config)
        self.layers = [
            Layer(load, config, index, kind, heads[index], rotaries[kind, heads[index][1]])
            for index, kind in enumerate(kinds)
        ]
        self.first_norm = load.tensor(f"{DECODER}.layers.0.input_layernorm.weight", self.hidden_size)
        self.last_input_norm = self.layers[-2].after_branches.following if len(kinds) > 1 else self.first_norm
        self.decoder_scalars, self.encoder_scalars = (  # [layers, 1]
            torch.stack([load.tensor(f"{stack}.layers.{index}.layer_scalar", 1) for index in range(len(kinds))])
            for stack in (DECODER, ENCODER)
        )
        self.head = load.head("lm_head", f"{DECODER}.embed_tokens", self.embedding, tied, quantizable=not load.coarse)
        self.kv_shapes = [layer.attention.kv_shape for layer in self.layers]
        self.kv_windows = [layer.attention.window for layer in self.layers]
        refuse_unread(config)

    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        return self.run(ids, batch, caches, None)

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        if side is None:  # Every row is a plain token.
            side = SideInputs(torch.zeros_like(ids), self.first_norm.new_zeros(len(ids), self.hidden_size))
        modes = side.modes[:, None]
        decoding = modes == RowMode.CANVAS
        x = torch.where(modes == RowMode.EMBEDDING, side.vectors, self.kernels.embed(ids, self.embedding) * self.scale)
        x = self._conditioned(x, side.vectors, decoding)
        scalars = torch.where(decoding.T, self.decoder_scalars, self.encoder_scalars)
        normed = self.kernels.rms_norm(x, self.first_norm, self.eps)
        for index, (layer, following) in enumerate(pairwise(self.layers)):
            normed = layer(normed, x, scalars[index], batch, caches[index], following.attention.qkv.weight)
        self.layers[-1].attention.store(normed, batch, caches[-1])
        return x

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        modes = torch.zeros_like(batch.positions) if modes is None else modes
        scales = torch.where(modes == RowMode.CANVAS, self.decoder_scalars[-1], self.encoder_scalars[-1])
        normed = self.kernels.rms_norm(x, self.last_input_norm, self.eps)
        return self.layers[-1](normed, x, scales, batch, cache, None, stored=True)

    def _conditioned(self, x: Tensor, expected: Tensor, decoding: Tensor) -> Tensor:
        """Adds self-conditioning to the rows that are `decoding`."""
        if not x.is_cpu or decoding.all():  # on a GPU, finding those rows would be a wait
            return torch.where(decoding, self.conditioning(x, expected * self.scale), x)
        if (rows := decoding[:, 0]).any():
            x[rows] = self.conditioning(x[rows], expected[rows] * self.scale)
        return x

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        return self.kernels.mix_rows(probabilities, self.embedding)


class SelfConditioning:
    """Adds the last step's expected embedding to each position's own. It is not split over ranks."""

    def __init__(self, load: Loader, config: Config) -> None:
        module = f"{DECODER}.self_conditioning"
        hidden, width = config.size("hidden_size"), config.size("intermediate_size")
        self.kernels, self.eps, self.activation = load.kernels, _eps(config), _activation(config)
        self.norm = load.tensor(f"{module}.pre_norm.weight", hidden)
        parts = [Part(f"{module}.gate_proj", width), Part(f"{module}.up_proj", width)]
        self.gate_up = load.weight(parts, hidden, quantizable=False)
        self.down = Linear(load, [Part(f"{module}.down_proj", hidden)], width, quantizable=False)

    def __call__(self, embedded: Tensor, expected_embedding: Tensor) -> Tensor:
        kernels = self.kernels
        gated = kernels.gated_linear(
            kernels.rms_norm(expected_embedding, self.norm, self.eps), self.gate_up, self.activation
        )
        return kernels.add_rms_norm(embedded, self.down(gated), None, self.eps)


class Layer:
    """Attention, then a dense MLP beside the routed experts. Only the experts are ever quantized while loading."""

    def __init__(
        self, load: Loader, config: Config, index: int, kind: str, heads: tuple[int, int], rotary: Tensor
    ) -> None:
        module, hidden, activation = f"{DECODER}.layers.{index}", config.size("hidden_size"), _activation(config)
        self.kernels, self.eps = load.kernels, _eps(config)

        def norm(name: str) -> Tensor:
            return load.tensor(f"{module}.{name}.weight", hidden)

        last = index + 1 == config.size("num_hidden_layers")
        self.attention = _attention(load, config, f"{module}.self_attn", kind, heads, rotary, last)
        self.after_attention = norm("post_attention_layernorm")
        self.mlp = GatedMLP(
            load, f"{module}.mlp", hidden, config.size("intermediate_size"), activation, quantizable=not load.coarse
        )
        self.experts = _experts(load, config, module)
        router_norm = load.tensor(f"{module}.router.scale", hidden)
        self.before_branches = norm("pre_feedforward_layernorm"), norm("pre_feedforward_layernorm_2"), router_norm
        dense, routed, both = (norm(f"post_feedforward_layernorm{suffix}") for suffix in ("_1", "_2", ""))
        following = f"{DECODER}.norm" if last else f"{DECODER}.layers.{index + 1}.input_layernorm"
        self.after_branches = BranchNorms(dense, routed, both, load.tensor(f"{following}.weight", hidden), self.eps)

    def __call__(
        self,
        x: Rows,
        residual: Tensor,
        scales: Tensor,
        batch: AttentionBatch,
        cache: KVCache,
        consumer: Weight | None,
        stored: bool = False,
    ) -> Rows:
        """Takes this layer's normed input and gives the next one's, which `consumer` multiplies.

        It adds to `residual` in place. `stored` is as in a call of `Attention`.
        """
        consumers = self.mlp.gate_up, self.experts.gate_up, None
        attended = self.attention(x, batch, cache, stored)
        for_mlp, for_experts, for_router = self.kernels.sandwich_norm(
            attended, residual, self.after_attention, self.before_branches, self.eps, consumers
        )
        dense, rows = self.mlp(for_mlp), self.experts.route(for_experts, for_router, batch)
        routed = self.experts.run(rows) if self.experts.shard.size > 1 else rows  # the ranks' sum precedes the norm
        return self.kernels.merge_branches(dense, routed, residual, self.after_branches, scales, consumer)


def _experts(load: Loader, config: Config, module: str) -> Experts:
    hidden, count, width = (config.size(key) for key in ("hidden_size", "num_experts", "moe_intermediate_size"))
    per_token = top_k(config, "top_k_experts")
    router = load.weight([Part(f"{module}.router.proj", count)], hidden, quantizable=False)
    scales = load.tensor(f"{module}.router.per_expert_scale", count, dtype=torch.float32)
    routing = SoftmaxRouting(per_token, logit_scale=hidden**-0.5, expert_scales=scales)
    return Experts(load, f"{module}.experts", router, routing, width, _activation(config))


def _attention(
    load: Loader, config: Config, module: str, kind: str, heads: tuple[int, int], rotary: Tensor, last: bool
) -> Attention:
    kv_heads, size = heads
    counts = {"q": config.size("num_attention_heads"), "k": kv_heads} | ({"v": kv_heads} if kind == SLIDING else {})
    q_norm, k_norm = (load.tensor(f"{module}.{name}_norm.weight", size) for name in "qk")
    bias = config.get("attention_bias", False)
    return Attention(
        load,
        [Part(f"{module}.{name}_proj", count * size, size) for name, count in counts.items()],
        f"{module}.o_proj",
        config.size("hidden_size"),
        HeadTransform(rotary, q_norm, k_norm, v_norm=True, eps=_eps(config)),
        qkv_bias=bias,
        out_bias=bias,
        scale=1.0,
        window=config.size("sliding_window") if kind == SLIDING else 0,
        quantizable=not load.coarse,
        queries_apart=last,
    )


def _head_shape(config: Config, index: int, kind: str) -> tuple[int, int]:
    """KV heads and head size: from the published keys, or from those that transformers saves in their place."""
    heads, size = config.size("num_key_value_heads"), config.size("head_dim")
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        own = layers.section(next((key for key in layers if int(key) == index), ""))
        return own.size("num_key_value_heads", heads), own.size("head_dim", size)
    if kind == FULL:
        return config.size("num_global_key_value_heads", heads), config.size("global_head_dim", 512)
    return heads, size


def _rotary(load: Loader, config: Config, kind: str, size: int, positions: int) -> Tensor:
    """A layer's rotary table. The proportional kind pairs dimensions over the whole head, and rotates the first few."""
    rope = config.section("rope_parameters").section(kind)
    if rope["rope_type"] not in ("default", "proportional"):
        raise ModelError(f"rope_type {rope['rope_type']!r} in {rope.name} is not supported")
    radians = 1.0 / theta_of(rope) ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope["rope_type"] == "proportional":
        radians /= rope.get("factor", 1.0)
        radians[int(rope.get("partial_rotary_factor", 1.0) * size // 2) :] = 0
    return rotary_table(load, radians, positions)


def _eps(config: Config) -> float:
    return config.get("rms_norm_eps", 1e-6)


def _activation(config: Config) -> Activation:
    return activation_named(config.get("hidden_activation", "gelu_pytorch_tanh"))
