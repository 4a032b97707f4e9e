"""LLaDA2: a mixture of experts.

2.1 also edits what it has written, 2.2 routes by block, deletes and inserts, and DMax is 2.0 tuned for soft tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import DEFAULT_MAX_TOKENS, Scheme
from unmask.decoders.block import BlockDiffusion
from unmask.decoders.dmax import SoftTokens
from unmask.decoders.llada2_edits import ShiftingEdits
from unmask.decoders.plan import RowMode
from unmask.errors import ModelError
from unmask.kernels.interface import AttentionBatch, KVCache
from unmask.models.base import Family, Model, SideInputs, Variant
from unmask.models.defaults import decoding_defaults, mask_id, tokenizer_stop_ids
from unmask.models.layers import FeedForward, MixtureOfExperts, block_routing, grouped_routing
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import MakeFeedForward, Names, Shape, Transformer

NAMES = Names(
    embedding="model.word_embeddings",
    qkv=("attention.query_key_value",),
    qk_norms=("attention.query_layernorm", "attention.key_layernorm"),
    attention_out="attention.dense",
)
DEFAULTS = SamplingParams(block_size=32, commit="threshold", threshold=0.95, temperature=0.0)
EDITING = replace(DEFAULTS, edit_threshold=0.9, max_edit_steps=16)
SHIFTING = replace(EDITING, threshold=0.5, edit_threshold=0.0)
DMAX = replace(DEFAULTS, commit="leading", threshold=0.5)  # as in its authors' evaluation on mathematics


def _network(folder: ModelFolder) -> tuple[Shape, MakeFeedForward]:
    config = folder.config
    config.require(score_function="sigmoid", norm_topk_prob=True, norm_head=False)
    config.require(use_rmsnorm=True, moe_router_enable_expert_bias=True)
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")  # DeepSeek's names for the same router
    biases = {"qkv_bias": config.get("use_qkv_bias", False), "out_bias": config.get("use_bias", False)}
    shape = Shape.read(config, names=NAMES, qk_norm=config.get("use_qk_norm", True), **biases)
    share = shape.rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 0.5))
    shape = replace(shape, rotary_share=share, eps=config.get("rms_norm_eps", 1e-5))  # its defaults are not Llama's
    config.require(rotary_dim=int(shape.head_dim * share))
    if "expert_capacity" in config:
        make_routing = block_routing
        config.ignore("n_group", "topk_group")
    else:
        make_routing = grouped_routing
        config.require(delete_token_id=None, split_token_id=None)

    def experts(load: Loader, layer: str, index: int) -> FeedForward | None:
        if index < config.get("first_k_dense_replace", 0):
            return None
        routing, shared = make_routing(load, f"{layer}.mlp", config), config.get("num_shared_experts", 0)
        return MixtureOfExperts(load, f"{layer}.mlp", config, shape.activation, routing, shared)

    return shape, experts


def build(folder: ModelFolder, load: Loader) -> Model:
    return Transformer(load, *_network(folder))


class SoftTokenTransformer(Transformer):
    """DMax's network. A soft row's input is a mix of two embeddings, scaled to the same mix of their lengths."""

    takes_side_inputs = True

    def __init__(self, folder: ModelFolder, load: Loader) -> None:
        super().__init__(load, *_network(folder))
        self._mask_id = mask_id(folder, "<|mask|>")

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        assert side is not None
        plain, share = self.embed(ids), side.vectors[:, :1].float()
        token, mask = plain.float(), self.embed(torch.full_like(ids[:1], self._mask_id)).float()
        mixed = (1 - share) * token + share * mask
        length = (1 - share) * _length(token) + share * _length(mask)
        soft = mixed * (length / (_length(mixed) + 1e-6))
        inputs = torch.where((side.modes[:, None] == RowMode.SOFT) & (share > 0), soft.to(plain.dtype), plain)
        return self.to_last_kv([layer.attention for layer in self.layers], inputs, batch, caches)


def _length(rows: Tensor) -> Tensor:
    return rows.square().sum(1, keepdim=True).sqrt()


@dataclass(frozen=True, kw_only=True)
class StepsWithinLength(BlockDiffusion):
    """Under its authors' rule, 2.0 gives a block no more steps than the answer has tokens."""

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        resolved = super().with_defaults(params)
        length, steps = resolved.max_tokens or DEFAULT_MAX_TOKENS, resolved.steps or resolved.block_size or 1
        return replace(resolved, steps=length) if resolved.commit == "threshold" and length < steps else resolved


def _scheme(folder: ModelFolder, kind: type[BlockDiffusion], defaults: SamplingParams) -> BlockDiffusion:
    stop_ids, mask = tokenizer_stop_ids(folder), mask_id(folder, "<|mask|>")
    return kind(defaults=decoding_defaults(folder, defaults), stop_ids=stop_ids, mask_id=mask)


def _dmax_scheme(folder: ModelFolder) -> Scheme:
    return replace(_scheme(folder, SoftTokens, DMAX), raw_confidence=True)


def _shifting_scheme(folder: ModelFolder) -> Scheme:
    config = folder.config
    ids = config.get("delete_token_id", 156930), config.get("split_token_id", 156931)
    if not all(0 <= token < config.size("vocab_size") for token in ids):
        raise ModelError(f"delete_token_id and split_token_id in {config.name} must be in its vocabulary")
    routing_block = config.size("block_size")
    return ShiftingEdits(
        defaults=decoding_defaults(folder, replace(SHIFTING, block_size=routing_block)),
        stop_ids=tokenizer_stop_ids(folder),
        mask_id=mask_id(folder, "<|mask|>"),
        raw_confidence=True,
        routing_block=routing_block,
        delete_id=ids[0],
        split_id=ids[1],
    )


VARIANTS = (
    Variant("2.0", r"llada[-_ ]?2[._]+0", lambda folder: _scheme(folder, StepsWithinLength, DEFAULTS)),
    Variant("2.1", r"llada[-_ ]?2[._]+1(?!\d)", lambda folder: _scheme(folder, BlockDiffusion, EDITING)),
    Variant("dmax", r"(?<![a-z0-9])dmax(?![a-z])", _dmax_scheme, build=SoftTokenTransformer),
    Variant("2.2", "", _shifting_scheme, config_key="expert_capacity"),
)
FAMILIES = [Family("llada2_moe", ("LLaDA2MoeModelLM",), build, VARIANTS[0].scheme, VARIANTS)]
