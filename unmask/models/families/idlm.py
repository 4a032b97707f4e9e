"""I-DLM: Qwen3's layers with causal attention, trained to draft from masks. It has SDAR's model type and tensors."""

from dataclasses import replace

from unmask.config.sampling import SamplingParams
from unmask.decoders.base import Scheme
from unmask.decoders.strided import Strided
from unmask.errors import ModelError
from unmask.models.defaults import decoding_defaults, mask_id
from unmask.models.loading.folder import ModelFolder

DEFAULTS = SamplingParams(commit="left_to_right", temperature=1.0, top_k=50, top_p=0.95)
CAUSAL_KEY = "use_regular_causal"


def is_idlm(folder: ModelFolder) -> bool:
    """Whether a folder with SDAR's model type is I-DLM. It refuses one that could be either.

    I-DLM's published configs have `use_regular_causal`. Its training configs leave that to the model's code, where it
    is on, and have block sizes that no published SDAR model has.
    """
    config, code = folder.config, folder.path / "modeling_sdar.py"
    if CAUSAL_KEY in config:
        return config.get(CAUSAL_KEY, False)
    if (size := config.size("block_size", 4)) < 8 and size != 4:
        sign = f"block_size={size} in {config.name}"
    elif code.is_file() and CAUSAL_KEY.encode() in code.read_bytes():
        sign = f"{CAUSAL_KEY} in {code}"
    else:
        return False
    raise ModelError(
        f"{sign} is a sign of I-DLM, which has SDAR's model type but is decoded differently. "
        f'Add "{CAUSAL_KEY}" to config.json: true for I-DLM, or false for SDAR'
    )


def scheme(folder: ModelFolder) -> Scheme:
    masks = folder.config.size("block_size", 2)  # in a row, as it was trained
    return Strided(
        defaults=decoding_defaults(folder, replace(DEFAULTS, block_size=masks + 1)),
        stop_ids=folder.stop_ids() | folder.tokenizer_ids("eos"),  # SGLang stops at both
        mask_id=mask_id(folder, "<|MASK|>"),
    )
