"""The engine's options."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from unmask.config.foreign import ENGINE, Foreign
from unmask.config.options import construct, option, used_as_in_vllm, validate
from unmask.config.registered import REGISTERED, USER_RULES, CommitRule
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.errors import ParameterError

_OF_A_REQUEST = Foreign("it is a setting of each request; for a default, use `override_generation_config`")
FOREIGN = {name: _OF_A_REQUEST for name in SETTINGS if name != "seed"} | ENGINE
# Values as vLLM spells them.
_SPELLINGS: dict[str, dict[Any, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto"},
    "max_model_len": {-1: None},
}
_NONE_IS_DEFAULT = ("gpu_memory_utilization", "enable_prefix_caching", "max_num_seqs", "enforce_eager")


@used_as_in_vllm(FOREIGN)
@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option("demo", "A Hub id, a folder, or a built-in model.")
    revision: str | None = option(None, "A branch, tag or commit of a Hub model.")
    tokenizer: str | None = option(None, "A Hub id or a folder to take the tokenizer from; by default the model.")
    tokenizer_revision: str | None = option(None, "A branch, tag or commit of a tokenizer on the Hub.")
    chat_template: str | None = option(None, "A Jinja file, or its text, in place of the model's chat template.")
    variant: str | None = option(None, "How to decode a model whose config does not say; by default its name decides.")
    adapter: str | None = option(None, "A PEFT LoRA adapter to merge into the weights: a folder or a Hub id.")
    draft_adapter: str | None = option(None, "A PEFT LoRA adapter that self-speculation uses for its drafts alone.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The compute type; auto is bfloat16 on a GPU and float32 on a CPU."
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    backend: Literal["auto", "triton", "cpu", "reference"] = option("auto", "The kernels; auto is the fastest.")
    quantization: str | None = option(
        None, "Quantize while loading: nvfp4, int8, fp8 or fp8_block. Quantized checkpoints are detected."
    )
    quantize_activations: bool | None = option(
        None, "Also quantize the inputs of quantized layers, which is faster. By default, only for FP8 on a GPU."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = option("auto", "The type of cached keys and values; auto is `dtype`.")
    load_format: Literal["auto", "dummy"] = option("auto", "dummy makes random weights from config.json alone.")
    max_model_len: int | None = option(
        None, "The most tokens in a prompt and its answer; by default the model's.", low=2
    )
    max_num_seqs: int = option(256, "The most answers in progress at once.", low=1)
    max_num_batched_tokens: int | None = option(
        None, "The most tokens in one forward; by default 16384 on a GPU and 4096 on a CPU.", low=1
    )
    page_size: int = option(16, "Tokens in a KV page.", low=1, high=4096)
    num_pages: int | None = option(None, "Pages in the KV pool; by default it is sized from free memory.", low=1)
    gpu_memory_utilization: float = option(0.9, "The share of a GPU's memory to fill.", above=0, high=1)
    enable_prefix_caching: bool = option(True, "Share the KV of equal prefixes between requests.")
    tensor_parallel_size: int = option(1, "Split each layer over this many GPUs, or CPU processes.", low=1, high=64)
    enforce_eager: bool = option(False, "Do not record and replay forwards (CUDA graphs, on a GPU).")
    seed: int | None = option(
        None, "Makes a run repeatable. Each request without a seed gets its own.", low=-(2**63), high=2**64 - 1
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, "Default `SamplingParams` fields, for requests that do not give their own."
    )
    commit_rules: Sequence[Callable[..., Any]] = option((), "Your own commit rules, which requests select by name.")
    sampler_mixins: Sequence[type] = option(
        (), "Your own sampler mixins. They change a step's result from last to first."
    )
    logits_processors: Sequence[type] = option((), "Your own logits processors, which run in this order.")

    def __post_init__(self) -> None:
        vars(self).update({name: _respelled(name, value) for name, value in vars(self).items()})
        validate(self)
        if self.chat_template is not None:  # replicas may not have the file, and a batch job records the text
            vars(self)["chat_template"] = _template_text(self.chat_template)
        for rule in self.commit_rules:  # one that was pickled, as Ray Data's are, is not yet registered in this process
            if not hasattr(rule, "reads"):
                raise ParameterError("commit_rules", "a commit rule is a function under @commit_rule()")
            USER_RULES[rule.__name__] = CommitRule(rule, rule.reads)
        self.request_defaults()
        if self.device == "meta":  # the kernels take it, to work out shapes
            raise ParameterError("device", "device 'meta' holds no values, so an engine cannot run on it")
        if self.quantization is not None:
            from unmask.kernels.formats import format_named  # it imports torch, which `--help` does without

            format_named(self.quantization)
        for mixin in self.sampler_mixins:
            if not hasattr(mixin, "postprocess"):
                raise ParameterError("sampler_mixins", f"sampler mixin {mixin.__name__} has no postprocess method")
        for processor in self.logits_processors:
            if not hasattr(processor, "plan"):
                raise ParameterError("logits_processors", f"{processor.__name__} is not a LogitsProcessor")

    def request_defaults(self) -> SamplingParams:
        """Reads `override_generation_config`. As in generation_config.json, `max_new_tokens` means `max_tokens`."""
        given = self.override_generation_config or {}
        with blaming_defaults():
            values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in given.items()}
            defaults = construct(SamplingParams, values)
            if defaults.seed is not None:
                raise ParameterError("seed", "seed would give every request the same draws; use the engine's seed")
            for name in sorted(name for name in defaults.given() if SETTINGS[name].per_request):
                raise ParameterError(name, f"{name} is for each request to set")
        return defaults

    # Every rank and replica starts from a pickled config, so registered families and rules travel with it.

    def __getstate__(self) -> tuple[dict[Any, Any], ...]:
        return vars(self), REGISTERED, USER_RULES

    def __setstate__(self, state: tuple[dict[Any, Any], ...]) -> None:
        for own, sent in zip(self.__getstate__(), state, strict=True):
            own.update(sent)


@contextmanager
def blaming_defaults() -> Iterator[None]:
    """A refusal inside names `override_generation_config`."""
    try:
        yield
    except ParameterError as error:
        raise ParameterError("override_generation_config", f"override_generation_config: {error}") from None


def _respelled(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None and name in _NONE_IS_DEFAULT:
        return getattr(EngineConfig, name)
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    return _SPELLINGS.get(name, {}).get(value, value) if isinstance(value, str | int) else value


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _template_text(given: str) -> str:
    try:
        text = given if is_jinja(given) else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        message = f"chat_template is neither Jinja text nor a file that can be read: {error}"
        raise ParameterError("chat_template", message) from None
    if not is_jinja(text):
        raise ParameterError("chat_template", f"chat_template names {given}, which holds no Jinja template")
    return text
