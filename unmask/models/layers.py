"""The layers that families are assembled from. Each loads its own weights, and is whole or a tensor-parallel shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from unmask.errors import ModelError, ParameterError
from unmask.kernels.interface import Activation, AttentionBatch, HeadTransform, KVCache, RoutedRows, Rows, Weight
from unmask.kernels.routing import BlockRouting, Routing
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part, Split

FeedForward = Callable[[Rows, AttentionBatch], Tensor]
SLIDING, FULL = "sliding_attention", "full_attention"  # the kinds of layer, as `layer_types` spells them

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def activation_named(name: str) -> Activation:
    """The kernels' name for an activation that a config names."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"activation {name!r} is not supported; those that are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def layer_kinds(config: Config, default: list[str]) -> list[str]:
    """The config's `layer_types`, which must be as many as the `default` ones."""
    kinds = config.get("layer_types", default)
    if len(kinds) != len(default) or any(kind not in (SLIDING, FULL) for kind in kinds):
        raise ModelError(f"layer_types in {config.name} must be {SLIDING} or {FULL} for each of {len(default)} layers")
    return kinds


class LayerNorm:
    def __init__(self, load: Loader, module: str, size: int, eps: float, bias: bool = True) -> None:
        names = ("gamma", "beta") if load.has(f"{module}.gamma") else ("weight", "bias")
        self.weight = load.tensor(f"{module}.{names[0]}", size)
        self.bias = load.tensor(f"{module}.{names[1]}", size, dummy=0.0) if bias else None
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Linear:
    """A product with one matrix, or with several `parts` joined into one.

    Under tensor parallelism, `split="rows"` gives only this rank's share of the outputs. `split="columns"` takes such a
    share, and sums the ranks' results.
    """

    def __init__(
        self,
        load: Loader,
        parts: Sequence[Part],
        columns: int,
        bias: bool = False,
        split: Split = None,
        quantizable: bool = True,
    ) -> None:
        self.kernels = load.kernels
        self.weight = load.weight(parts, columns, split, quantizable)
        self.bias = load.bias(parts, split) if bias else None
        self.all_reduce = load.shard.all_reduce if split == "columns" and load.shard.size > 1 else None
        if self.all_reduce and load.shard.rank:
            self.bias = None  # only rank 0 adds it, since the ranks' results are summed

    def __call__(self, x: Rows) -> Tensor:
        out = self.kernels.linear(x, self.weight, self.bias)
        return self.all_reduce(out) if self.all_reduce else out


class Attention:
    """Self-attention over the paged KV cache, with its input and output projections."""

    def __init__(
        self,
        load: Loader,
        qkv: Sequence[Part],
        out: str,
        hidden: int,
        transform: HeadTransform,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        window: int = 0,
        quantizable: bool = True,
    ) -> None:
        """Each part's `unit` is the head size. If `qkv` has only two parts, the keys serve as the values too."""
        self.kernels = load.kernels
        self.head_dim = qkv[0].unit
        if (heads := qkv[0].rows // self.head_dim) % load.shard.size:
            raise ParameterError("tensor_parallel_size", f"tensor_parallel_size must divide the model's {heads} heads")
        if qkv[0].rows % qkv[1].rows:
            raise ModelError(f"{heads} attention heads cannot share {qkv[1].rows // self.head_dim} KV heads evenly")
        self.heads = [len(load.shard.part(part.rows, part.unit, part.module)) // self.head_dim for part in qkv]
        if qkv_bias and transform.k_norm is None and load.kernels.kv_cache_dtype == "fp8":
            load.warnings.add(
                "kv_cache_dtype='fp8' can ruin the answers of models whose keys have a bias and no norm, such as Qwen2"
            )
        self.qkv = Linear(load, qkv, hidden, qkv_bias, "rows", quantizable)
        self.out = Linear(load, [Part(out, hidden)], qkv[0].rows, out_bias, "columns", quantizable)
        self.transform = transform
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.window = window
        self.kv_shape = (self.heads[1], self.head_dim)

    def __call__(self, x: Rows, batch: AttentionBatch, cache: KVCache) -> Tensor:
        return self.out(self.attend(x, batch, cache))

    def attend(self, x: Rows, batch: AttentionBatch, cache: KVCache) -> Tensor:
        """This rank's heads, before the output projection."""
        if self.window:
            batch = batch.sliding or batch
        q, *kv = self.qkv(x).view(x.shape[0], -1, self.head_dim).split_with_sizes(self.heads, 1)
        q = self.kernels.store_kv(q, kv[0], kv[-1], self.transform, cache, batch)
        return self.kernels.attend(q, cache, batch, self.scale, self.window)


class GatedMLP:
    """Computes down(activation(gate(x)) * up(x))."""

    def __init__(
        self,
        load: Loader,
        module: str,
        hidden: int,
        width: int,
        activation: Activation,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        quantizable: bool = True,
    ) -> None:
        gate, up, down = (f"{module}.{name}" for name in names)
        self.kernels = load.kernels
        self.gate_up = load.weight([Part(gate, width), Part(up, width)], hidden, "rows", quantizable)
        self.down = Linear(load, [Part(down, hidden)], width, False, "columns", quantizable)
        self.activation = activation

    def __call__(self, x: Rows, batch: AttentionBatch | None = None) -> Tensor:
        return self.down(self.kernels.gated_linear_for(x, self.gate_up, self.activation, self.down.weight))


class Experts:
    """Gated MLPs, of which a router picks a few for each row.

    Each rank holds a slice of every expert, so that ranks get equal work, and the whole router, so that they pick
    alike.
    """

    def __init__(
        self, load: Loader, module: str, router: Weight, routing: Routing, width: int, activation: Activation
    ) -> None:
        self.kernels, self.shard = load.kernels, load.shard
        self.router, self.routing, self.activation = router, routing, activation
        count, hidden = router.shape
        self.gate_up, self.down = load.experts(module, count, hidden, width)

    def route(self, x: Rows, router_input: Tensor, batch: AttentionBatch) -> RoutedRows:
        routing = self.routing
        if isinstance(routing, BlockRouting):
            routing = replace(routing, positions=batch.positions)
        topk_ids, topk_weights = self.kernels.select_experts(router_input, self.router, routing)
        return RoutedRows(x, self.gate_up, self.down, topk_ids, topk_weights, self.activation)

    def run(self, rows: RoutedRows) -> Tensor:
        return self.shard.all_reduce(self.kernels.experts(*rows.arguments))
