"""Trains a network on packed batches: Muon for the layers' matrices, AdamW for the rest."""

import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from transformers import Qwen3ForCausalLM

from .batches import Batch

MUON_RATE, ADAM_RATE, WEIGHT_DECAY, MOMENTUM = 0.008, 0.004, 0.03, 0.92
WARMUP_STEPS, DECAY_SHARE, REPORT_EVERY = 30, 0.9, 100


class Muon:
    """torch.optim.Muon orthogonalises in bfloat16, which is very slow on a CPU without it. This stays in float32."""

    def __init__(self, matrices: list[torch.nn.Parameter]) -> None:
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in self.momenta.items():
            assert matrix.grad is not None
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
            rows, columns = matrix.shape
            update = _orthogonalize(update.T).T * (rows / columns) ** 0.5 if rows > columns else _orthogonalize(update)
            matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(update, alpha=rate)


def _orthogonalize(wide: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iterations, which bring every singular value close to 1."""
    wide = wide / (wide.norm() + 1e-7)
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445)
    return wide


def train(network: Qwen3ForCausalLM, batches: Iterator[Batch], steps: int) -> Iterator[str]:
    """Trains in place, and yields a line of progress now and then, last after the final step."""
    weights = dict(network.named_parameters())
    muon = Muon([weight for name, weight in weights.items() if "_proj" in name])
    others = [weight for name, weight in weights.items() if "_proj" not in name]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    for layer in network.model.layers:
        layer.compile(dynamic=False)

    began, total = time.monotonic(), 0.0
    for step in range(1, steps + 1):
        loss = _loss(network, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        scale = min(step / WARMUP_STEPS, 1.0, (steps + 1 - step) / (DECAY_SHARE * steps))
        adam.param_groups[0]["lr"] = ADAM_RATE * scale
        adam.step()
        muon.step(MUON_RATE * scale)
        network.zero_grad()
        total += loss.item()
        if step % REPORT_EVERY == 0 or step == steps:
            mean, total = total / (step % REPORT_EVERY or REPORT_EVERY), 0.0
            yield f"step {step}/{steps}  loss {mean:.4f}  {time.monotonic() - began:.0f} s"


def _loss(network: Qwen3ForCausalLM, batch: Batch) -> torch.Tensor:
    hidden = network.model(batch.ids, attention_mask=batch.visible, position_ids=batch.positions).last_hidden_state
    scored = batch.weights > 0
    losses = F.cross_entropy(network.lm_head(hidden[scored]), batch.targets[scored], reduction="none")
    return losses @ batch.weights[scored] / batch.weights.sum()
