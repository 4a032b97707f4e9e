"""The engine's options."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from unmask.errors import ParameterError
from unmask.models.registered import REGISTERED
from unmask.options import option, validate


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str = option("demo", "A Hub id, a folder, or a built-in model.")
    revision: str | None = option(None, "A branch, tag or commit of a Hub model.")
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
    quantize_activations: bool = option(False, "Round the inputs of quantized weights too, for faster arithmetic.")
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
    sampler_mixins: Sequence[type] = option((), "Your own sampler mixins; the first has the last word.")
    logits_processors: Sequence[type] = option((), "Your own logits processors, which run in this order.")

    def __post_init__(self) -> None:
        for name in ("adapter", "draft_adapter"):
            if isinstance(path := vars(self)[name], os.PathLike):
                vars(self)[name] = os.fspath(path)
        validate(self)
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

    # Every rank and replica starts from a pickled config, so that is how a registered family reaches them.

    def __getstate__(self) -> tuple[dict[str, Any], dict[Any, Any]]:
        return vars(self), REGISTERED

    def __setstate__(self, state: tuple[dict[str, Any], dict[Any, Any]]) -> None:
        vars(self).update(state[0])
        REGISTERED.update(state[1])
