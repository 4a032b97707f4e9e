"""The layers that families are assembled from. Each loads its own weights, and is whole or a tensor-parallel shard."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.errors import ModelError, ParameterError
from unmask.kernels.interface import Activation, AttentionBatch, HeadTransform, KVCache, RoutedRows, Rows, Weight
from unmask.kernels.routing import BlockRouting, GroupedRouting, Routing, SoftmaxRouting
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


class Projection(Linear):
    """The product that gives this rank's heads of queries, keys and values. A part that is left out has no heads."""

    def __init__(self, load: Loader, parts: Sequence[Part], columns: int, bias: bool, quantizable: bool) -> None:
        super().__init__(load, parts, columns, bias, "rows", quantizable)
        self.head_dim = parts[0].unit
        self.heads = [len(load.own_rows(part, "rows")) // self.head_dim for part in parts]

    def split_heads(self, x: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [rows, heads, head size]."""
        q, *kv = self(x).view(x.shape[0], -1, self.head_dim).split_with_sizes(self.heads, 1)
        return q, kv[0], kv[-1]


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
        queries_apart: bool = False,
    ) -> None:
        """Each part's `unit` is the head size. If `qkv` has only two parts, the keys serve as the values too.

        With `queries_apart`, the queries have a product of their own, so a row can store its KV without them.
        """
        self.kernels = load.kernels
        self.head_dim = qkv[0].unit
        if (heads := qkv[0].rows // self.head_dim) % load.shard.size:
            raise ParameterError("tensor_parallel_size", f"tensor_parallel_size must divide the model's {heads} heads")
        if qkv[0].rows % qkv[1].rows:
            raise ModelError(f"{heads} attention heads cannot share {qkv[1].rows // self.head_dim} KV heads evenly")
        if qkv_bias and transform.k_norm is None and load.kernels.kv_cache_dtype == "fp8":
            load.warnings.add(
                "kv_cache_dtype='fp8' can ruin the answers of models whose keys have a bias and no norm, such as Qwen2"
            )
        project = partial(Projection, load, columns=hidden, bias=qkv_bias, quantizable=quantizable)
        q, *kv = qkv
        self.queries = project([q, *(part.left_out() for part in kv)]) if queries_apart else None
        self.qkv = project([q.left_out(), *kv] if queries_apart else qkv)
        self.out = Linear(load, [Part(out, hidden)], qkv[0].rows, out_bias, "columns", quantizable)
        self.transform = transform
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.window = window
        self.kv_shape = (self.qkv.heads[1], self.head_dim)

    def __call__(self, x: Rows, batch: AttentionBatch, cache: KVCache, stored: bool = False) -> Tensor:
        """Stores the rows' KV, and attends. With `queries_apart`, `stored` says that `store` has done the first."""
        return self.out(self.attend(x, batch, cache, stored))

    def attend(self, x: Rows, batch: AttentionBatch, cache: KVCache, stored: bool = False) -> Tensor:
        """This rank's heads, before the output projection."""
        if self.queries and not stored:
            self.store(x, batch, cache)
        q = self._project(self.queries or self.qkv, x, batch, cache)
        return self.kernels.attend(q, cache, self._own_pages(batch), self.scale, self.window)

    def store(self, x: Rows, batch: AttentionBatch, cache: KVCache) -> None:
        """Writes the rows' keys and values to the cache."""
        self._project(self.qkv, x, batch, cache)

    def _project(self, projection: Projection, x: Rows, batch: AttentionBatch, cache: KVCache) -> Tensor:
        """Stores any keys and values that the projection has, and returns any queries."""
        return self.kernels.store_kv(*projection.split_heads(x), self.transform, cache, self._own_pages(batch))

    def _own_pages(self, batch: AttentionBatch) -> AttentionBatch:
        return batch.sliding if self.window and batch.sliding else batch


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


def top_k(config: Config, key: str = "num_experts_per_tok") -> int:
    if config.size(key) > config.size("num_experts"):
        raise ModelError(f"{key} in {config.name} is more than its {config['num_experts']} experts")
    return config.size(key)


def softmax_routing(config: Config) -> Routing:
    return SoftmaxRouting(top_k(config), config.get("norm_topk_prob", False))


def grouped_routing(load: Loader, module: str, config: Config) -> Routing:
    count, per_token = config.size("num_experts"), top_k(config)
    groups, kept = config.size("n_group"), config.size("topk_group")
    size, rest = divmod(count, groups)
    if rest or size < 2 or kept > groups or kept * size < per_token:
        raise ModelError(f"n_group and topk_group in {config.name} do not give {per_token} of its {count} experts")
    bias = _expert_bias(load, module, config)
    return GroupedRouting(per_token, bias, groups, kept, config.get("routed_scaling_factor", 2.5))


def block_routing(load: Loader, module: str, config: Config) -> Routing:
    count, per_token, capacity = config.size("num_experts"), top_k(config), config.size("expert_capacity")
    if not per_token <= capacity <= count:
        raise ModelError(f"expert_capacity in {config.name} must be from {per_token} to {count}; got {capacity}")
    bias = _expert_bias(load, module, config)
    return BlockRouting(per_token, bias, config.size("block_size"), capacity, config.get("routed_scaling_factor", 2.5))


def _expert_bias(load: Loader, module: str, config: Config) -> Tensor:
    return load.tensor(f"{module}.gate.expert_bias", config.size("num_experts"), dummy=0.0, dtype=torch.float32)


class MixtureOfExperts:
    def __init__(
        self,
        load: Loader,
        module: str,
        config: Config,
        activation: Activation,
        routing: Routing,
        shared: int = 0,
        width: int = 0,
    ) -> None:
        """`shared` is the number of further experts that every row goes through, with no weight."""
        count, hidden = config.size("num_experts"), config.size("hidden_size")
        width = width or config.size("moe_intermediate_size")
        router = load.weight([Part(f"{module}.gate", count)], hidden, quantizable=False)
        self.experts = Experts(load, f"{module}.experts", router, routing, width, activation)
        self.shared = GatedMLP(load, f"{module}.shared_experts", hidden, width * shared, activation) if shared else None

    def __call__(self, x: Tensor, batch: AttentionBatch) -> Tensor:
        routed = self.experts.run(self.experts.route(x, x, batch))
        return routed.add_(self.shared(x)) if self.shared else routed


def rows_mixed_by(mlp: FeedForward) -> int:
    """The size of the blocks of rows whose results depend on each other, or 0 if that is not known."""
    if type(mlp) is MixtureOfExperts:
        return mlp.experts.routing.block if isinstance(mlp.experts.routing, BlockRouting) else 1
    return 1 if type(mlp) is GatedMLP else 0
