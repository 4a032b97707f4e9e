"""Stable-DiffCoder: Llama's layers, trained for block diffusion."""

from dataclasses import dataclass

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Decoder, Scheme, output_positions
from unmask.decoders.block import BlockDiffusion
from unmask.decoders.prompt import Prompt
from unmask.models.base import Family
from unmask.models.defaults import decoding_defaults, mask_id, tokenizer_stop_ids
from unmask.models.families.llama import network
from unmask.models.loading.folder import ModelFolder
from unmask.sampler.batch import SampleRequest

DEFAULTS = SamplingParams(max_tokens=128, block_size=4, commit="threshold", threshold=0.95, temperature=0.0)


def even_over_masks(step: int, steps: int, size: int, left: int) -> int:
    """A quota schedule that spreads the block's masks, and not its size, over its steps."""
    return -(-left // max(1, steps - step))


@dataclass(frozen=True, kw_only=True)
class EndsAtLength(BlockDiffusion):
    """Blocks are counted from position 0, and the last one is cut at `max_tokens`."""

    caches = ("delayed",)  # its `start` gives the usual decoders

    def start(self, request: SampleRequest, prompt: Prompt, max_model_len: int) -> Decoder:
        return super().start(request, prompt, output_positions(request, max_model_len).stop)


def scheme(folder: ModelFolder) -> Scheme:
    return EndsAtLength(
        defaults=decoding_defaults(folder, DEFAULTS),
        stop_ids=tokenizer_stop_ids(folder),
        mask_id=mask_id(folder, "<[MASK_TOKEN]>"),
        schedule=even_over_masks,
        raw_confidence=True,
    )


FAMILIES = [Family("llama", ("StableDiffcoderForCausalLM",), network, scheme)]
