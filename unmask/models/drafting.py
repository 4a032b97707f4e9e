"""A transformer with an adapter that only its drafting rows go through. Merged, it would change the verifier too."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from unmask.decoders.inserts import RowMode
from unmask.kernels.interface import AttentionBatch, KVCache, Rows
from unmask.models.base import SideInputs
from unmask.models.layers import Attention
from unmask.models.loading.adapter import Adapter
from unmask.models.loading.loader import Loader, Part
from unmask.models.transformer import Shape, Transformer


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

    def __call__(self, drafting: Tensor, x: Rows, batch: AttentionBatch, cache: KVCache) -> Tensor:
        if not self.update:
            return self.attention(x, batch, cache)
        linear, projection = self.kernels.linear, self.attention.out
        heads = self.attention.attend(x, batch, cache)
        plain = linear(heads, projection.weight, projection.bias)
        adapted = linear(linear(heads, self.a).mul_(self.update.scale), self.b).add_(plain)
        return self.shard.all_reduce(torch.where(drafting, adapted, plain))  # the ranks' updates add up as well


class DraftingTransformer(Transformer):
    takes_side_inputs = True

    def __init__(self, load: Loader, shape: Shape, adapter: Adapter) -> None:
        super().__init__(load, shape)
        module = f"{shape.names.layer}.{shape.names.attention_out}"
        self.adapted = [
            AdaptedAttention(load, adapter, layer.attention, module.format(index), shape)
            for index, layer in enumerate(self.layers)
        ]
        adapter.check_all_used("an attention's output projection, which is all that a draft adapter can change")

    def run(self, ids: Tensor, batch: AttentionBatch, caches: Sequence[KVCache], side: SideInputs | None) -> Tensor:
        assert side is not None
        drafting = side.modes[:, None] == RowMode.DRAFT
        if drafting.is_cpu and not drafting.any():  # on a GPU, asking would be a wait, and a graph cannot branch
            return self.forward(ids, batch, caches)
        return self.through([partial(attention, drafting) for attention in self.adapted], ids, batch, caches)
