"""Llama, Qwen2 and Qwen3: autoregressive models, which the engine runs as blocks of one."""

from functools import partial

from unmask.decoders.autoregressive import Autoregressive
from unmask.decoders.base import Scheme
from unmask.models.base import Family, Model
from unmask.models.defaults import decoding_defaults, sampling_defaults
from unmask.models.loading.folder import ModelFolder
from unmask.models.loading.loader import Loader
from unmask.models.transformer import Shape, Transformer, sliding_windows
from unmask.sampler.params import SamplingParams


def llama(folder: ModelFolder, load: Loader) -> Model:
    return Transformer(load, Shape.read(folder.config))


def qwen2(folder: ModelFolder, load: Loader, slides: bool = False) -> Model:
    windows = sliding_windows(folder.config) if slides else ()
    return Transformer(load, Shape.read(folder.config, qkv_bias=True, out_bias=False, windows=windows))


def qwen3(folder: ModelFolder, load: Loader, slides: bool = False) -> Model:
    windows = sliding_windows(folder.config) if slides else ()
    return Transformer(load, Shape.read(folder.config, qk_norm=True, windows=windows))


def scheme(folder: ModelFolder) -> Scheme:
    folder.config.require(is_causal=True)
    defaults = sampling_defaults(folder).over(SamplingParams(commit="left_to_right"))
    return Autoregressive(defaults=decoding_defaults(folder, defaults), stop_ids=folder.stop_ids())


FAMILIES = [
    Family("llama", ("LlamaForCausalLM",), llama, scheme),
    Family("qwen2", ("Qwen2ForCausalLM",), partial(qwen2, slides=True), scheme),
    Family("qwen3", ("Qwen3ForCausalLM",), partial(qwen3, slides=True), scheme),
]
