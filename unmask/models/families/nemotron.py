"""Nemotron-Labs-Diffusion: Ministral 3's layers, which run both causally and over a block of masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.nemotron import ThreeModes
from unmask.decoders.plan import RowMode
from unmask.errors import ModelError
from unmask.kernels.interface import AttentionBatch, KVCache, Rows
from unmask.models.base import Family, Model, SideInputs
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.layers import Attention
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader, Part
from unmask.models.transformer import Names, Shape, Transformer

NAMES = Names(
    embedding="encoder.embed_tokens", final_norm="encoder.norm", head="diffusion_head", layer="encoder.layers.{}"
)
DEFAULTS = SamplingParams(mode="diffusion", max_tokens=128, commit="threshold", threshold=0.9, temperature=0.0)


class AdaptedAttention:
    """Attention with a low-rank update of its output projection."""

    def __init__(self, load: Loader, adapter: Adapter, attention: Attention, module: str, shape: Shape) -> None:
        self.kernels, self.shard, self.attention = load.kernels, load.shard, attention
        columns = shape.heads * shape.head_dim
        self.update = update = adapter.update(module, (shape.hidden, columns))
        if update:
            with load.reading(adapter.tensors):
                self.a = load.weight([Part(update.a, update.rank)], columns, "columns", quantizable=False)
                self.b = load.weight([Part(update.b, shape.hidden)], update.rank, quantizable=False)

    def __call__(
        self, drafting: Tensor, x: Rows, batch: AttentionBatch, cache: KVCache, stored: bool = False
    ) -> Tensor:
        if not self.update:
            return self.attention(x, batch, cache, stored)
        linear, projection = self.kernels.linear, self.attention.out
        heads = self.attention.attend(x, batch, cache, stored)
        plain = linear(heads, projection.weight, projection.bias)
        adapted = linear(linear(heads, self.a).mul_(self.update.scale), self.b).add_(plain)
        chosen = torch.where(drafting, adapted, plain)
        return self.shard.all_reduce(chosen)  # the ranks' updates add up as well


class DraftingTransformer(Transformer):
    """A transformer with an adapter that only the rows of a draft go through.

    Merging the adapter into the weights would also change the rows that verify the draft.
    """

    takes_side_inputs = True

    def __init__(self, load: Loader, shape: Shape, adapter: Adapter) -> None:
        super().__init__(load, shape)
        module = f"{shape.names.layer}.{shape.names.attention_out}"
        self.adapted = [
            AdaptedAttention(load, adapter, layer.attention, module.format(index), shape)
            for index, layer in enumerate(self.layers)
        ]
        adapter.check_all_used("an attention's output projection, which is all that a draft adapter can change")

    def first_part(
        self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None
    ) -> Tensor:
        assert side is not None
        if (drafting := _drafting(side.modes)) is None:
            return super().first_part(ids, batch, caches, side)
        attentions = [partial(attention, drafting) for attention in self.adapted]
        return self.to_last_kv(attentions, self.embed(ids), batch, caches)

    def second_part(self, x: Tensor, batch: AttentionBatch, cache: KVCache, modes: Tensor | None) -> Tensor:
        assert modes is not None
        if (drafting := _drafting(modes)) is None:
            return super().second_part(x, batch, cache, modes)
        return self.from_last_kv(partial(self.adapted[-1], drafting, stored=True), x, batch, cache)


def _drafting(modes: Tensor) -> Tensor | None:
    """Which rows draft, [rows, 1], or None if it is known that none does."""
    drafting = modes[:, None] == RowMode.DRAFT
    # On a GPU, asking would be a wait, and a graph cannot branch.
    return None if drafting.is_cpu and not drafting.any() else drafting


def build(folder: ModelFolder, load: Loader, draft_adapter: Adapter | None = None) -> Model:
    config = folder.config
    config.require(sliding_window=None)
    if config.get("dlm_paradigm", "bidirectional") not in ("bidirectional", "block_diff", "autoregressive"):
        raise ModelError(f"dlm_paradigm={config['dlm_paradigm']!r} in {config.name} is not supported")
    shape = Shape.read(config, names=NAMES)
    shape = replace(shape, query_growth=shape.rope.get("llama_4_scaling_beta", 0.0))
    return DraftingTransformer(load, shape, draft_adapter) if draft_adapter else Transformer(load, shape)


def scheme(folder: ModelFolder) -> Scheme:
    defaults = SamplingParams(block_size=folder.config.size("block_size", 32)).over(DEFAULTS)
    return ThreeModes(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=folder.stop_ids(),
        mask_id=mask_id(folder),
        raw_confidence=True,
    )


FAMILIES = [Family("nemotron_labs_diffusion", ("NemotronLabsDiffusionModel",), build, scheme, build_drafting=build)]
