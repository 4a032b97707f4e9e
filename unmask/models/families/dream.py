"""Dream: Qwen2's layers and next-token logits, fully bidirectional."""

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.bidirectional import Bidirectional
from unmask.decoders.masked import linear_noise
from unmask.models.base import Family
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.families.d2f import with_d2f
from unmask.models.families.llama import qwen2
from unmask.models.loading.folder import ModelFolder

DEFAULTS = SamplingParams(commit="ancestral", steps=512, temperature=0.0)  # its authors call this rule `origin`


def scheme(folder: ModelFolder) -> Scheme:
    return Bidirectional(
        defaults=decoding_defaults(folder, DEFAULTS),
        stop_ids=folder.stop_ids() | folder.tokenizer_ids("pad"),  # DiffuCoder ends its answers by padding them
        mask_id=mask_id(folder, "<|mask|>"),
        schedule=linear_noise,
        shift=1,
        takes_guidance=True,
    )


FAMILIES = [Family("Dream", ("DreamModel",), qwen2, scheme, with_d2f(scheme, shift=1))]
