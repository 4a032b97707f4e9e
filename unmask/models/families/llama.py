"""Llama, Qwen2 and Qwen3: autoregressive models, which the engine runs as blocks of one."""

from functools import partial
from typing import Any

from unmask.config.sampling import SamplingParams
from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Scheme
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, sampling_defaults
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer
from unmask.models.unread_keys import follow_transformers

# How their layers differ from Llama's.
QWEN2: dict[str, Any] = {"qkv_bias": True, "out_bias": False}
QWEN3: dict[str, Any] = {"qk_norm": True}


def network(folder: ModelFolder, load: Loader, **differences: Any) -> Model:
    """The network of a diffusion model that was trained from Llama, or with `differences` from a relative."""
    return Transformer(load, Shape.read(folder.config, **differences))


qwen2, qwen3 = partial(network, **QWEN2), partial(network, **QWEN3)


def causal(folder: ModelFolder, load: Loader, **differences: Any) -> Model:
    shape = Shape.read(folder.config, default_theta=10000.0, **differences)  # transformers' default
    folder.config.require(is_causal=True)
    follow_transformers(folder.config, shape.rope)
    return Transformer(load, shape)


def scheme(folder: ModelFolder) -> Scheme:
    defaults = sampling_defaults(folder).over(SamplingParams(commit="left_to_right"))
    return Autoregressive(defaults=decoding_defaults(folder, defaults), stop_ids=folder.stop_ids())


FAMILIES = [
    Family("llama", ("LlamaForCausalLM",), causal, scheme),
    Family("qwen2", ("Qwen2ForCausalLM",), partial(causal, **QWEN2, slides=True), scheme),
    Family("qwen3", ("Qwen3ForCausalLM",), partial(causal, **QWEN3, slides=True), scheme),
]
