"""Refuses a config with a key that looks as if it changes the arithmetic, and that the model did not read.

Trainers and converters leave keys of all sorts in a config, so an unknown key cannot be refused just for that. A new
model, though, often keeps its predecessor's `model_type` and tensors, and differs by one key.
"""

import re
import reprlib

from unmask.errors import ModelError
from unmask.models.loading.folder import Config
from unmask.models.loading.layouts import FORMAT_KEY

ARITHMETIC = re.compile(
    r"rope|rotary|alibi|position|scal(e|ing)|multiplier|logit|soft_?cap|clip|clamp|norm|bias|residual|embed|shift"
    r"|attn|attention|window|sink|head|layer|mlp|ffn|gate|gating|expert|moe|rout|top_?k_|scor(e|ing)|activation"
    r"|glu|conditioning|parallel_block|(^|_)(qk|qkv|kv|act|conv|mup|nope|causal)(_|$)"
)
SWITCH = re.compile(r"^(use|enable|apply)_|_enabled$")  # if true, it turns on something that the family lacks
# These are for training, for other heads or for a choice of kernels, or the tensors' shapes already tell them.
INERT = re.compile(
    r"^(_|init|output_|classifier_|pooler_|tie_)|drop|loss|checkpoint|implementation|flash|fuse|liger|precision|dtype"
    r"|(^|_)train|backend|token_ids?$|intermediate_size$"
    r"|(^|_)(grad|optim|lr_|learning_rate|weight_decay|warmup|freeze|frozen|recompute|reentrant|jitter|distill|teacher)"
    r"|update_rate|offload|deepspeed|fsdp|deepep|wandb|unsloth|(^|_)(ema|amp|peft|bf16|fp16|bfloat16)(_|$)|^use_lora$"
    r"|(tensor|sequence|pipeline|context|data|expert|model)_parallel|compile|triton|sdpa|xformers|gemm(_|$)|kernels?$"
    r"|^use_(\w+_)?cache$|return_dict"
)
# No converter leaves these behind. Whoever sets one expects other arithmetic.
DELIBERATE = re.compile(
    r"soft_?cap|^(attention|embedding|residual)_multiplier|logits?_scal|clip_qkv|^alibi$"
    r"|^(mup_enabled|use_mup)$|parallel_(block|attn|residual)"
)


def follow_transformers(config: Config, *sections: Config) -> None:
    """Ignores unread keys, for a family whose code is in transformers, which would ignore them too.

    It does not if the config has `auto_map`: the folder then brings code of its own, which may read any key.
    """
    if "auto_map" not in config:
        for each in (config, *sections):
            each.ignore(*(key for key in each if not DELIBERATE.search(key)))


def refuse_unread(config: Config) -> None:
    """Raises for the first unread key that seems to change the arithmetic. One that is false, 0 or empty passes.

    A copy that `unmask quantize` wrote must stay loadable, so there a switch also passes unless its name is suspect.
    """
    is_own_copy = FORMAT_KEY in config.section("quantization_config")
    for key, value in config.items():
        suspect = ARITHMETIC.search(key) or (value is True and SWITCH.search(key) and not is_own_copy)
        if value and suspect and key not in config.read and not INERT.search(key):
            raise ModelError(
                f"{key}={reprlib.repr(value)} in {config.name} is not supported: this family does not implement it. "
                "If it changes no result, remove it"
            )
