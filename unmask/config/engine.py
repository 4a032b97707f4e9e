"""The engine's options."""

import json
import os
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from unmask.config.options import Foreign, also_takes, assignable, construct, flag_of, option, options_of, validate
from unmask.config.registered import REGISTERED
from unmask.config.sampling import SETTINGS, SamplingParams
from unmask.config.vllm import ENGINE
from unmask.errors import ParameterError

_OF_A_REQUEST = Foreign("it is a setting of each request; for a default, use `override_generation_config`", (None,))
FOREIGN = {spec.name: _OF_A_REQUEST for spec in options_of(SamplingParams) if spec.name != "seed"} | ENGINE
# Values as vLLM spells them.
_SPELLINGS: dict[str, dict[Any, Any]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto"},
    "max_model_len": {-1: None},
}
_NONE_IS_DEFAULT = ("gpu_memory_utilization", "enable_prefix_caching", "max_num_seqs", "enforce_eager")


@assignable
@also_takes(FOREIGN)
@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option("demo", "A Hub id, a folder, or a built-in model.")
    revision: str | None = option(None, "A branch, tag or commit of a Hub model.")
    tokenizer: str | None = option(None, "A Hub id or a folder to take the tokenizer from; by default the model.")
    tokenizer_revision: str | None = option(None, "A branch, tag or commit of a tokenizer on the Hub.")
    chat_template: str | None = option(None, "A Jinja file, or its text, in place of the model's chat template.")
    variant: str | None = option(None, "The way of decoding, where only a model's name tells it; by default from that.")
    adapter: str | None = option(None, "A PEFT LoRA adapter to merge into the weights: a folder or a Hub id.")
    draft_adapter: str | None = option(None, "A PEFT LoRA adapter that is on only while self-speculation drafts.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "The compute type; auto is bfloat16 on a GPU and float32 on a CPU."
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    backend: Literal["auto", "triton", "cpu", "reference"] = option("auto", "The kernels; auto is the fastest.")
    quantization: str | None = option(
        None, "Quantize while loading: nvfp4, int8, fp8 or fp8_block. Quantized checkpoints are detected."
    )
    quantize_activations: bool | None = option(
        None, "Round the inputs of quantized weights too, for faster arithmetic; by default only for FP8 on a GPU."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = option("auto", "The type of cached keys and values; auto is `dtype`.")
    load_format: Literal["auto", "dummy"] = option("auto", "dummy makes random weights from config.json alone.")
    max_model_len: int | None = option(
        None, "The most tokens in a prompt and its answer; by default the model's.", low=2
    )
    max_num_seqs: int = option(256, "The most answers in progress at once.", low=1)
    max_num_batched_tokens: int | None = option(
        None, "The most rows in a forward; by default 16384 on a GPU and 4096 on a CPU.", low=1
    )
    page_size: int = option(16, "Tokens in a KV page.", low=1, high=4096)
    num_pages: int | None = option(None, "Pages in the KV pool; by default it is sized from free memory.", low=1)
    gpu_memory_utilization: float = option(0.9, "The share of a GPU's memory to fill.", above=0, high=1)
    enable_prefix_caching: bool = option(True, "Share the KV of equal prefixes between requests.")
    tensor_parallel_size: int = option(1, "Split each layer over this many GPUs, or CPU processes.", low=1, high=64)
    enforce_eager: bool = option(False, "Do not replay forwards from CUDA graphs, or from tapes on a CPU.")
    seed: int | None = option(
        None, "Makes requests without a seed repeatable, yet different from each other.", low=-(2**63), high=2**64 - 1
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, "Decoding settings, diffusion's included, for requests that do not give their own."
    )
    sampler_mixins: Sequence[type] = option((), "Your own sampler mixins; the first has the last word.")
    logits_processors: Sequence[type] = option((), "Your own logits processors, which run in this order.")

    def __post_init__(self) -> None:
        vars(self).update({name: _respelled(name, value) for name, value in vars(self).items()})
        validate(self)
        if self.chat_template is not None:  # replicas may not have the file, and a batch job records the text
            vars(self)["chat_template"] = _template_text(self.chat_template)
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

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Gives a script's own parser a flag for each option that is not a class, for `LLM(**vars(args))`."""
        for spec in options_of(EngineConfig):
            if spec.kind != Sequence[type]:
                parser.add_argument(flag_of(spec.name), default=spec.default, help=spec.help, **_reading(spec.kind))
        parser.add_argument("--trust-remote-code", action="store_true", help="Ignored.")
        return parser

    def request_defaults(self) -> SamplingParams:
        """`override_generation_config`, in which generation_config.json's `max_new_tokens` is `max_tokens`."""
        given = self.override_generation_config or {}
        try:
            values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in given.items()}
            defaults = construct(SamplingParams, values)
            if defaults.seed is not None:
                raise ParameterError("seed", "seed would give every request the same draws; use the engine's seed")
            for name in sorted(name for name in defaults.given() if SETTINGS[name].per_request):
                raise ParameterError(name, f"{name} is for each request to set")
        except ParameterError as error:
            raise ParameterError("override_generation_config", f"override_generation_config: {error}") from None
        return defaults

    # Every rank and replica starts from a pickled config, so that is how a registered family reaches them.

    def __getstate__(self) -> tuple[dict[str, Any], dict[Any, Any]]:
        return vars(self), REGISTERED

    def __setstate__(self, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
        vars(self).update(state[0])
        REGISTERED.update(state[1])


def _respelled(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None and name in _NONE_IS_DEFAULT:
        return getattr(EngineConfig, name)
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    return _SPELLINGS.get(name, {}).get(value, value) if isinstance(value, str | int) else value


def _reading(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": BooleanOptionalAction}
    return {"type": json.loads if kind == Mapping[str, Any] else kind if kind in (int, float) else str}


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
