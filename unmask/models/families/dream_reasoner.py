"""DreamReasoner: Qwen3's layers, trained for block diffusion. It has Dream's model type, but is decoded as SDAR is."""

from dataclasses import replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.block import BlockDiffusion
from unmask.models.base import Family
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families.llama import qwen3
from unmask.models.loading.folder import ModelFolder

# Those of SGLang's LowConfidence, which its authors serve it with.
DEFAULTS = SamplingParams(commit="threshold", threshold=0.95, temperature=0.0)


def scheme(folder: ModelFolder) -> Scheme:
    defaults = replace(DEFAULTS, block_size=folder.config.size("block_size", 32))
    return BlockDiffusion(
        defaults=decoding_defaults(folder, defaults),
        stop_ids=folder.stop_ids() | folder.tokenizer_ids("eos"),  # SGLang stops at both
        mask_id=mask_id(folder),
    )


FAMILIES = [Family("Dream", ("DreamForCausalLM",), qwen3, scheme)]
