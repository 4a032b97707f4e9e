"""The rules by which a router's scores pick each row's experts.

A row's routing must not depend on its batch, so PyTorch only does work here that is exact or that it does row by row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class SoftmaxRouting:
    """The experts with the highest logits. Their weights are a softmax over them, or over all without `renormalize`."""

    top_k: int
    renormalize: bool = True
    logit_scale: float = 1.0
    expert_scales: Tensor | None = None  # float32 [experts], a factor on each one's weight

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        best, ids = logits.topk(self.top_k)
        scaled = best if self.renormalize else logits
        probs = (scaled if self.logit_scale == 1 else scaled * self.logit_scale).softmax(-1)
        weights = probs if self.renormalize else probs.gather(1, ids)
        return ids, weights if self.expert_scales is None else weights * self.expert_scales[ids]


@dataclass(frozen=True, slots=True)
class GroupedRouting:
    """The experts with the highest sigmoid scores, within the groups whose best two score highest."""

    top_k: int
    bias: Tensor  # float32 [experts]. It takes part in the choice, but not in the weights
    groups: int
    kept_groups: int
    scale: float = 1.0  # what several weights add up to

    def select(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        ranks = (scores + self.bias).unflatten(1, (self.groups, -1))
        worth = ranks.topk(2).values.sum(-1)  # [rows, groups]
        penalty = torch.full_like(worth, -torch.inf).scatter_(1, worth.topk(self.kept_groups).indices, 0.0)
        ids = (ranks + penalty[..., None]).flatten(1).topk(self.top_k).indices
        weights = scores.gather(1, ids)
        if self.top_k > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids, weights * self.scale


Routing = SoftmaxRouting | GroupedRouting
