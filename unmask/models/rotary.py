"""The tables by position: rotary angles, and factors on queries."""

from typing import Any

import torch
from torch import Tensor

from unmask.errors import ModelError
from unmask.kernels.interface import Kernels
from unmask.models.loading.folder import Config
from unmask.models.loading.loader import Loader

SCALED = ("linear", "llama3", "yarn")  # the kinds whose frequencies do not change with a sequence's length
NOT_SCALING = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")
CHUNK = 2**16  # positions of a table made at once


def rope_parameters(config: Config, default_theta: float | None = None) -> Config:
    """Reads a config's rotary settings, in the form of transformers 5's `rope_parameters`.

    Older configs have `rope_theta` and `rope_scaling` instead. If a config has both forms, the scaling comes from
    `rope_scaling`, as in transformers.
    """
    given, theta = dict(config.section("rope_parameters")), config.get("rope_theta")
    if scaling := config.section("rope_scaling"):
        kept = {key: given[key] for key in NOT_SCALING if key in given and key not in config}
        given = kept | scaling
    rope = Config(config.name, {"rope_theta": theta, **given})
    if "rope_theta" not in rope:
        if default_theta is None:
            raise ModelError(f"{config.name} has no 'rope_theta'; add the value that the model was trained with")
        rope["rope_theta"] = default_theta
    theta_of(rope)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] not in ("default", *SCALED):
        raise ModelError(
            f"rope_type {rope['rope_type']!r} is not supported; the scaled kinds that are: {', '.join(SCALED)}"
        )
    rope.ignore("original_max_position_embeddings", "attention_factor", "mscale", "mscale_all_dim")  # transformers' own
    rope.ignore("max_position_embeddings")  # Ministral 3's config class copies it here
    return rope


def theta_of(rope: Config) -> float:
    if not (theta := rope.typed("rope_theta", float)):
        raise ModelError(f"'rope_theta' in {rope.name} must be above 0")
    return theta


def frequencies(rope: dict[str, Any], width: int, trained: int) -> tuple[Tensor, float]:
    """The radians per position, [width / 2], and a factor on cosines and sines. `width` dimensions are rotated."""
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {key: value for key, value in rope.items() if key not in ("partial_rotary_factor", "llama_4_scaling_beta")}
    try:
        config = LlamaConfig(head_dim=width, max_position_embeddings=trained, rope_parameters=rope)
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    except Exception as error:  # transformers' validation raises types of its own
        raise ModelError(f"the {rope['rope_type']} rope scaling in config.json is not valid: {error}") from error


def rotary_table(load: Loader, radians: Tensor, positions: int, factor: float = 1.0) -> Tensor:
    """The table for `HeadTransform.rotary`: float32 [positions, width]. Its bytes are counted as weights."""
    device = load.kernels.device
    table = torch.empty(positions, 2 * len(radians), dtype=torch.float32, device=device)
    load.nbytes += table.nbytes
    if device.type == "meta":  # arithmetic there imports PyTorch's compiler, which adds seconds to every start
        return table
    for start in range(0, positions, CHUNK):
        angles = torch.arange(start, min(start + CHUNK, positions), device=device)[:, None] * radians.to(device)
        table[start : start + CHUNK] = torch.cat([angles.cos(), angles.sin()], dim=1) * factor
    return table


def query_scales(rope: Config, growth: float, positions: int, kernels: Kernels) -> Tensor | None:
    """Llama 4's factor on each position's query, [positions, 1, 1]. None if it is 1 at all of them."""
    if not growth or positions <= (trained := rope.size("original_max_position_embeddings")):
        return None
    if kernels.device.type == "meta":
        return torch.empty(positions, 1, 1, device="meta")
    scales = 1 + growth * (torch.arange(positions) // trained).log1p()
    return scales.view(-1, 1, 1).to(kernels.device, kernels.dtype)
