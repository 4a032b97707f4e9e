"""Tiny-A2D: Qwen models converted to block diffusion (bd3lm) or to fully bidirectional diffusion (mdlm)."""

from collections.abc import Callable
from functools import partial

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.block import BlockDiffusion
from unmask.decoders.masked import rounded_share
from unmask.models.base import Family, Variant
from unmask.models.defaults import decoding_defaults, mask_id, tokenizer_stop_ids
from unmask.models.families.llama import qwen2, qwen3
from unmask.models.loading.folder import ModelFolder


def scheme(kind: Callable[..., Scheme], block_size: int, folder: ModelFolder) -> Scheme:
    defaults = SamplingParams(max_tokens=128, block_size=block_size, commit="static", temperature=0.0)
    return kind(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=tokenizer_stop_ids(folder),
        mask_id=mask_id(folder, "<|mask|>"),
        schedule=rounded_share,
        raw_confidence=True,
    )


VARIANTS = (
    Variant("bd3lm", "bd3lm", partial(scheme, partial(BlockDiffusion, aligned_to_prompt=True), 32)),
    Variant("mdlm", "mdlm", partial(scheme, partial(Bidirectional, takes_guidance=True), 128)),
)
CHAT = {"enable_thinking": False}  # as its authors render chats
FAMILIES = [
    Family("a2d-qwen3", ("A2DQwen3LMHeadModel",), qwen3, VARIANTS[0].scheme, VARIANTS, template_defaults=CHAT),
    Family("a2d-qwen2", ("A2DQwen2LMHeadModel",), qwen2, VARIANTS[0].scheme, VARIANTS, template_defaults=CHAT),
]
