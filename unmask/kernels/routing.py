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
        return ids, _shares(scores, ids) * self.scale


@dataclass(frozen=True, slots=True)
class BlockRouting:
    """The experts with the highest sigmoid scores, among the `capacity` that score highest anywhere in a row's block.

    Blocks start at the multiples of `block` in each request, and a request's rows must start at one. A padding row has
    position 0, so it is a block alone.
    """

    top_k: int
    bias: Tensor  # float32 [experts]. It takes part in both choices, but not in the weights
    block: int
    capacity: int
    scale: float = 1.0  # what several weights add up to
    positions: Tensor | None = None  # int32 [rows], which each forward fills in

    def select(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        assert self.positions is not None
        ranks = scores + self.bias
        first_rows = (torch.arange(len(ranks), device=ranks.device) - self.positions % self.block).clamp_(min=0)
        worth = torch.full_like(ranks, -torch.inf).scatter_reduce_(
            0, first_rows[:, None].expand_as(ranks), ranks, "amax"
        )
        allowed = worth[first_rows].topk(self.capacity).indices
        ids = allowed.gather(1, ranks.gather(1, allowed).topk(self.top_k).indices)
        return ids, _shares(scores, ids) * self.scale


def _shares(scores: Tensor, ids: Tensor) -> Tensor:
    weights = scores.gather(1, ids)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20) if ids.shape[1] > 1 else weights


Routing = SoftmaxRouting | GroupedRouting | BlockRouting
