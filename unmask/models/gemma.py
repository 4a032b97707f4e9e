"""DiffusionGemma's network: one stack of Gemma 4 layers, in which each row runs as the encoder or as the decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.decoders.inserts import RowMode
from unmask.errors import ModelError
from unmask.kernels.interface import Activation, AttentionBatch, HeadTransform, KVCache
from unmask.models.base import Model, SideInputs
from unmask.models.layers import Attention, Experts, GatedMLP, Linear, activation_named
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part

DECODER = "model.decoder"
ENCODER = "model.encoder.language_model"  # it shares every weight but its layers' scalars
SLIDING, FULL = "sliding_attention", "full_attention"


class DiffusionGemma(Model):
    takes_side_inputs = True

    def __init__(self, load: Loader, config: Config, tied: bool) -> None:
        if (bidirectional := config.get("use_bidirectional_attention", "vision")) != "vision":
            raise ModelError(f"use_bidirectional_attention={bidirectional!r} in {config.name} is not supported")
        self.kernels = load.kernels
        self.context = load.context(config.size("max_position_embeddings"))
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.soft_cap = config.get("final_logit_softcapping", 30.0)
        self.eps = _eps(config)
        self.scale = torch.tensor(self.hidden_size**0.5, dtype=load.kernels.dtype).item()  # rounded, as in training
        kinds = _layer_kinds(config)
        heads = [_head_shape(config, index, kind) for index, kind in enumerate(kinds)]
        needed = {(kind, size) for kind, (_, size) in zip(kinds, heads, strict=True)}
        rotaries = {(kind, size): _rotary(load, config, kind, size, self.context) for kind, size in needed}
        self.embedding = load.table(f"{DECODER}.embed_tokens", self.vocab_size, self.hidden_size)
        self.conditioning = SelfConditioning(load, config)
        self.layers = [
            Layer(load, config, index, kind, heads[index], rotaries[kind, heads[index][1]])
            for index, kind in enumerate(kinds)
        ]
        self.final_norm = load.tensor(f"{DECODER}.norm.weight", self.hidden_size)
        self.head = load.head("lm_head", f"{DECODER}.embed_tokens", self.embedding, tied)
        self.kv_shapes = [layer.attention.kv_shape for layer in self.layers]
        self.kv_windows = [layer.attention.window for layer in self.layers]

    def forward(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache]) -> Tensor:
        vectors = torch.zeros(len(ids), self.hidden_size, dtype=self.kernels.dtype, device=ids.device)
        return self.run(ids, batch, caches, SideInputs(torch.zeros_like(ids), vectors))

    def run(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None) -> Tensor:
        if side is None:
            return self.forward(ids, batch, caches)
        modes = side.modes[:, None]
        decoding = modes == RowMode.CANVAS
        x = torch.where(modes == RowMode.EMBEDDING, side.vectors, self.kernels.embed(ids, self.embedding) * self.scale)
        x = torch.where(decoding, self.conditioning(x, side.vectors * self.scale), x)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.update(x, decoding, batch, cache)
        return self.kernels.rms_norm(x, self.final_norm, self.eps)

    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        return self.kernels.mix_rows(probabilities, self.embedding)


class SelfConditioning:
    """Adds what the last step expected at each position to its embedding. Every rank holds it whole."""

    def __init__(self, load: Loader, config: Config) -> None:
        module, hidden, width = (
            f"{DECODER}.self_conditioning",
            config.size("hidden_size"),
            config.size("intermediate_size"),
        )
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


class Router:
    """Every rank holds it whole, so all choose the same experts."""

    def __init__(self, load: Loader, config: Config, module: str) -> None:
        hidden, count = config.size("hidden_size"), config.size("num_experts")
        self.kernels, self.eps, self.top = load.kernels, _eps(config), config.size("top_k_experts")
        if self.top > count:
            raise ModelError(f"top_k_experts in {config.name} is more than its {count} experts")
        self.norm = load.tensor(f"{module}.scale", hidden)
        self.temper = hidden**-0.5
        self.weight = load.weight([Part(f"{module}.proj", count)], hidden, quantizable=False)
        self.expert_scales = load.tensor(f"{module}.per_expert_scale", count, dtype=torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares."""
        scores = torch.empty(len(x), len(self.expert_scales), dtype=torch.float32, device=x.device)
        self.kernels.logits(self.kernels.rms_norm(x, self.norm, self.eps), self.weight, scores)
        best, topk_ids = scores.topk(self.top, dim=-1)
        return topk_ids, (best * self.temper).softmax(dim=-1) * self.expert_scales[topk_ids]


class Layer:
    """Attention, then a dense MLP beside the routed experts. Only the experts are ever quantized while loading."""

    def __init__(
        self, load: Loader, config: Config, index: int, kind: str, heads: tuple[int, int], rotary: Tensor
    ) -> None:
        module, hidden, activation = f"{DECODER}.layers.{index}", config.size("hidden_size"), _activation(config)
        self.kernels, self.eps = load.kernels, _eps(config)

        def norm(name: str) -> Tensor:
            return load.tensor(f"{module}.{name}.weight", hidden)

        self.attention = _attention(load, config, f"{module}.self_attn", kind, heads, rotary)
        self.before_attention, self.after_attention = norm("input_layernorm"), norm("post_attention_layernorm")
        self.mlp = GatedMLP(
            load, f"{module}.mlp", hidden, config.size("intermediate_size"), activation, quantizable=False
        )
        self.before_mlp, self.after_mlp = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm_1")
        self.router = Router(load, config, f"{module}.router")
        count, width = config.size("num_experts"), config.size("moe_intermediate_size")
        self.experts = Experts(load, f"{module}.experts", count, hidden, width, activation)
        self.before_experts = norm("pre_feedforward_layernorm_2")
        self.after_experts = norm("post_feedforward_layernorm_2")
        self.after_both = norm("post_feedforward_layernorm")
        self.decoder_scalar = load.tensor(f"{module}.layer_scalar", 1)
        self.encoder_scalar = load.tensor(f"{ENCODER}.layers.{index}.layer_scalar", 1)

    def update(self, x: Tensor, decoding: Tensor, batch: AttentionBatch, cache: KVCache) -> None:
        """Changes the residual stream in place. `decoding` is bool [rows, 1]."""
        norm, add_norm, eps = self.kernels.rms_norm, self.kernels.add_rms_norm, self.eps
        attended = norm(self.attention(norm(x, self.before_attention, eps), batch, cache), self.after_attention, eps)
        dense = norm(self.mlp(add_norm(attended, x, self.before_mlp, eps)), self.after_mlp, eps)
        routed = norm(self.experts(norm(x, self.before_experts, eps), *self.router(x)), self.after_experts, eps)
        x += add_norm(routed, dense, self.after_both, eps)
        x *= torch.where(decoding, self.decoder_scalar, self.encoder_scalar)


def _attention(
    load: Loader, config: Config, module: str, kind: str, heads: tuple[int, int], rotary: Tensor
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
        quantizable=False,
    )


def _layer_kinds(config: Config) -> list[str]:
    count = config.size("num_hidden_layers")
    kinds = config.get("layer_types", [SLIDING if (index + 1) % 6 else FULL for index in range(count)])
    if len(kinds) != count or any(kind not in (SLIDING, FULL) for kind in kinds):
        raise ModelError(f"layer_types in {config.name} must be {SLIDING} or {FULL} for each of {count} layers")
    return [*kinds[:-1], FULL]  # as transformers reads it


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
    """Proportional rotary pairs dimensions over the whole head and turns only the first pairs."""
    rope = config.section("rope_parameters").section(kind)
    if rope["rope_type"] not in ("default", "proportional"):
        raise ModelError(f"rope_type {rope['rope_type']!r} in {rope.name} is not supported")
    radians = 1.0 / rope.typed("rope_theta", float) ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope["rope_type"] == "proportional":
        radians /= rope.get("factor", 1.0)
        radians[int(rope.get("partial_rotary_factor", 1.0) * size // 2) :] = 0
    # Made in place, and counted among the weights: at the full context the two tables take 0.8 GB.
    places = torch.arange(positions, dtype=torch.float32, device=load.kernels.device)
    table = torch.outer(places, radians.repeat(2).to(places.device))
    table[:, : size // 2].cos_()
    table[:, size // 2 :].sin_()
    load.nbytes += table.nbytes
    return table


def _eps(config: Config) -> float:
    return config.get("rms_norm_eps", 1e-6)


def _activation(config: Config) -> Activation:
    return activation_named(config.get("hidden_activation", "gelu_pytorch_tanh"))
