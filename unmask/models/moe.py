"""Mixture-of-experts layers, and the routers of Qwen3-MoE and LLaDA2 as their configs give them."""

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Activation, AttentionBatch
from unmask.kernels.routing import BlockRouting, GroupedRouting, Routing, SoftmaxRouting
from unmask.models.layers import Experts, GatedMLP
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part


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
