"""Llama, Qwen2 and Qwen3: autoregressive models, which the engine runs as blocks of one."""

from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Scheme
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, sampling_defaults
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer
from unmask.sampler.params import SamplingParams


def llama(folder: ModelFolder, load: Loader) -> Model:
    return Transformer(load, Shape.read(folder.config))


def qwen2(folder: ModelFolder, load: Loader) -> Model:
    return Transformer(load, Shape.read(folder.config, qkv_bias=True, out_bias=False))


def qwen3(folder: ModelFolder, load: Loader) -> Model:
    return Transformer(load, Shape.read(folder.config, qk_norm=True))


def scheme(folder: ModelFolder) -> Scheme:
    defaults = sampling_defaults(folder).over(SamplingParams(commit="left_to_right"))
    return Autoregressive(defaults=decoding_defaults(folder, defaults), stop_ids=folder.stop_ids())


FAMILIES = [
    Family("llama", ("LlamaForCausalLM",), llama, scheme),
    Family("qwen2", ("Qwen2ForCausalLM",), qwen2, scheme),
    Family("qwen3", ("Qwen3ForCausalLM",), qwen3, scheme),
]
