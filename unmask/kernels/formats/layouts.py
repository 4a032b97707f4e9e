"""What several formats share: compressed-tensors' declarations, and reading the scales of 8-bit codes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from unmask.errors import ModelError

if TYPE_CHECKING:
    from unmask.models.loading.checkpoint import Checkpoint
    from unmask.models.loading.folder import Config

COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True, slots=True)
class Scaling:
    """The rows and columns that share a scale. 0 is all of them."""

    rows: int
    columns: int

    def open(self, checkpoint: "Checkpoint", name: str, shape: tuple[int, int]) -> Callable[[range], Tensor]:
        """Takes a matrix's scales, and returns what reads those of given rows, as float32 [rows, groups]."""
        height = self.rows or shape[0]
        down, across = -(-shape[0] // height), -(-shape[1] // (self.columns or shape[1]))
        shapes: list[tuple[int, ...]] = [(down, across)]
        if self.columns:
            shapes.append((down, 1, across, 1))  # ModelOpt's
        else:
            shapes += [(down,)] if self.rows else [(1,), ()]
        entry = checkpoint.take(name, shapes, ["F32", "BF16", "F16", "F8_E8M0"])

        def read(rows: range) -> Tensor:
            scales = entry.read(...).float().reshape(down, across)[torch.arange(rows.start, rows.stop) // height]
            if not (usable := scales.isfinite() & (scales >= 0)).all():
                raise ModelError(f"tensor {name} holds {scales[~usable][0].item()}, which is not a usable scale")
            return scales

        return read


PER_TENSOR, PER_CHANNEL = Scaling(0, 0), Scaling(1, 0)


def weight_schemes(settings: "Config") -> list["Config"]:
    """How each group of a compressed-tensors declaration quantizes its weights, but for groups that do not."""
    for key, what in (("transform_config", "config_groups"), ("sparsity_config", "targets")):
        if (section := settings.section(key)).get(what) and section.get("format") != "dense":
            raise ModelError(f"{section.name} is not supported")
    groups = settings.section("config_groups")
    schemes = [scheme for name in groups if (scheme := groups.section(name).section("weights"))]
    for scheme in schemes:
        scheme.require(symmetric=True, dynamic=False)
    return schemes


def is_byte(scheme: "Config", kind: str) -> bool:
    return (scheme.get("type", "int"), scheme.get("num_bits", 8)) == (kind, 8)


def byte_scaling(settings: "Config", kind: str) -> Scaling | None:
    """The scaling that compressed-tensors settings declare, if all their weights are 8-bit of this `kind`."""
    schemes = weight_schemes(settings)
    if not schemes or not all(is_byte(scheme, kind) for scheme in schemes):
        return None
    scalings = {_scaling(scheme) for scheme in schemes}
    if len(scalings) > 1:
        raise ModelError(f"{settings.name} mixes strategies for its weights, which is not supported")
    return scalings.pop()


def _scaling(scheme: "Config") -> Scaling:
    strategy = scheme.get("strategy", "group" if scheme.get("group_size", -1) > 0 else "tensor")
    if strategy == "block":
        return block_scaling(scheme, "block_structure")
    if strategy == "group":
        return Scaling(1, scheme.size("group_size"))
    if strategy not in ("tensor", "channel"):
        raise ModelError(f"strategy {strategy!r} in {scheme.name} is not supported")
    return PER_TENSOR if strategy == "tensor" else PER_CHANNEL


def block_scaling(settings: "Config", key: str) -> Scaling:
    sizes = settings.typed(key, list)
    if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        raise ModelError(f"{key!r} in {settings.name} must be two positive integers; got {sizes}")
    return Scaling(*sizes)


def compressed_tensors(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    """A `quantization_config` for compressed-tensors. It names the head, which in vLLM is no `Linear`."""
    group = {"targets": ["Linear", "lm_head"], "weights": weights, "input_activations": inputs}
    return {"format": format, "quantization_status": "compressed", "config_groups": {"group_0": group}}
