"""Mixture-of-experts layers: a router picks each row's experts, in float32 and with no host sync.

A row's routing must not depend on the batch, so products and sigmoids come from the kernels. PyTorch only does work
that is exact, or that it does row by row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Activation
from unmask.models.layers import Experts, GatedMLP
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader, Part


class Router:
    def __init__(self, load: Loader, module: str, config: Config) -> None:
        self.kernels = load.kernels
        self.count, self.per_row = config.size("num_experts"), config.size("num_experts_per_tok")
        if self.per_row > self.count:
            raise ModelError(f"num_experts_per_tok in {config.name} is more than its {self.count} experts")
        self.weight = load.weight([Part(module, self.count)], config.size("hidden_size"), quantizable=False)

    def logits(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], self.count, dtype=torch.float32)
        self.kernels.logits(x, self.weight, out)
        return out


class SoftmaxRouter(Router):
    """Qwen3-MoE's: the likeliest experts of a softmax over all."""

    def __init__(self, load: Loader, module: str, config: Config) -> None:
        super().__init__(load, module, config)
        self.renormalize = config.get("norm_topk_prob", False)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.logits(x)
        best, topk_ids = logits.topk(self.per_row)
        return topk_ids, best.softmax(-1) if self.renormalize else logits.softmax(-1).gather(1, topk_ids)


class GroupedRouter(Router):
    """Sigmoid scores, within the best groups of experts. A bias takes part in the choice, but not in the shares."""

    def __init__(self, load: Loader, module: str, config: Config) -> None:
        super().__init__(load, module, config)
        self.bias = load.tensor(f"{module}.expert_bias", self.count, dummy=0.0, dtype=torch.float32)
        self.groups, self.kept_groups = config.size("n_group"), config.size("topk_group")
        self.scale = config.get("routed_scaling_factor", 1.0)
        size, rest = divmod(self.count, self.groups)
        if rest or size < 2 or self.kept_groups > self.groups or self.kept_groups * size < self.per_row:
            raise ModelError(
                f"n_group and topk_group in {config.name} do not give {self.per_row} of its {self.count} experts"
            )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.kernels.activate(self.logits(x), "sigmoid")
        ranks = (scores + self.bias).unflatten(1, (self.groups, -1))
        worth = ranks.topk(2).values.sum(-1)  # [rows, groups]
        penalty = torch.full_like(worth, -torch.inf).scatter_(1, worth.topk(self.kept_groups).indices, 0.0)
        topk_ids = (ranks + penalty[..., None]).flatten(1).topk(self.per_row).indices
        topk_weights = scores.gather(1, topk_ids)
        if self.per_row > 1:
            topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
        return topk_ids, topk_weights * self.scale


class MixtureOfExperts:
    def __init__(
        self,
        load: Loader,
        module: str,
        config: Config,
        activation: Activation,
        route: Callable[[Tensor], tuple[Tensor, Tensor]],
        shared: int = 0,
    ) -> None:
        """`route` gives each row's experts and their shares. Every row also takes the `shared` experts, unweighted."""
        hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
        self.route = route
        self.experts = Experts(load, f"{module}.experts", config.size("num_experts"), hidden, width, activation)
        self.shared = GatedMLP(load, f"{module}.shared_experts", hidden, width * shared, activation) if shared else None

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.route(x))
        return routed.add_(self.shared(x)) if self.shared else routed
