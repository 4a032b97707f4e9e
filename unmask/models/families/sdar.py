"""SDAR: Qwen3's layers, trained for block diffusion."""

from unmask.decoders.base import Scheme
from unmask.decoders.block import BlockDiffusion
from unmask.models.base import Family
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families.llama import qwen3
from unmask.models.loading.folder import ModelFolder
from unmask.sampler.params import SamplingParams

DEFAULTS = SamplingParams(block_size=4, commit="threshold", threshold=0.85, temperature=1.0)


def scheme(folder: ModelFolder) -> Scheme:
    return BlockDiffusion(
        defaults=decoding_defaults(folder, DEFAULTS), stop_ids=folder.stop_ids(), mask_id=mask_id(folder, "<|MASK|>")
    )


FAMILIES = [Family("sdar", ("SDARForCausalLM",), qwen3, scheme)]
