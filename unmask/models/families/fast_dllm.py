"""Fast-dLLM v2: Qwen2's layers and next-token logits, trained for block diffusion."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.sub_blocks import CachedSubBlocks
from unmask.models.base import Family
from unmask.models.defaults import decoding_defaults, mask_id, tokenizer_stop_ids
from unmask.models.families.llama import qwen2
from unmask.models.loading.folder import ModelFolder

DEFAULTS = SamplingParams(sub_block_size=8, commit="threshold", threshold=1.0, temperature=0.0, top_p=0.95)


def scheme(folder: ModelFolder) -> Scheme:
    return CachedSubBlocks(
        defaults=decoding_defaults(folder, SamplingParams(block_size=folder.config.size("bd_size", 32)).over(DEFAULTS)),
        # Its authors ignore the second id, which is in generation_config.json.
        stop_ids=folder.config.ids("eos_token_id") or tokenizer_stop_ids(folder),
        mask_id=mask_id(folder, "|<MASK>|"),
    )


FAMILIES = [Family("Fast_dLLM_Qwen", ("Fast_dLLM_QwenForCausalLM",), qwen2, scheme)]
