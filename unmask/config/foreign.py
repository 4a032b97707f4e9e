"""Other engines' arguments, which are not options here: those that are ignored, and what to use in place of the rest.

docs/vllm.md's table is generated from this file.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from unmask.errors import ParameterError


@dataclass(frozen=True)
class Foreign:
    note: str  # why it is ignored, or what to use instead
    harmless: tuple[Any, ...] = ()  # values that ask for nothing, and so are accepted. None always is
    ignored: bool = False  # every value is accepted
    is_switch: bool = False  # as a flag, it takes no value


def _ignored(reason: str, names: str = "", switches: str = "") -> dict[str, Foreign]:
    with_values = dict.fromkeys(names.split(), Foreign(reason, ignored=True))
    return with_values | dict.fromkeys(switches.split(), Foreign(reason, ignored=True, is_switch=True))


def _refused(instead: str, names: str = "", *harmless: Any, **defaults: Any) -> dict[str, Foreign]:
    """Each of `names` accepts only the `harmless` values. Each keyword is an argument with its one harmless value."""
    own = {name: Foreign(instead, (value,), is_switch=isinstance(value, bool)) for name, value in defaults.items()}
    return dict.fromkeys(names.split(), Foreign(instead, harmless)) | own


# Of vLLM's `LLM` and `EngineArgs`.
ENGINE = (
    _ignored("no code from a checkpoint ever runs", "code_revision", "trust_remote_code")
    | _ignored("an engine can always sleep; a server needs --enable-admin-routes", switches="enable_sleep_mode")
    | _ignored("nothing is logged for each step", switches="disable_log_stats use_tqdm_on_load")
    | _ignored(
        "it tunes a part of vLLM, and changes no answer",
        "swap_space compilation_config attention_config attention_backend max_seq_len_to_capture "
        "distributed_executor_backend structured_outputs_config guided_decoding_backend",
        "enable_chunked_prefill async_scheduling disable_custom_all_reduce enable_expert_parallel "
        "enable_extensible_kv_cache",
    )
    | _ignored("the limits are fixed", "max_logprobs limit_mm_per_prompt")
    | _ignored("thoughts are found by the chat template's tags", "reasoning_parser")
    | _ignored("only the serve and batch commands name a model", "served_model_name")
    | _refused("use `page_size` for KV pages; a diffusion block's size is a setting of each request", "block_size")
    | _refused("use `num_pages`", "num_gpu_blocks_override kv_cache_memory_bytes")
    | _refused("use --replicas, of the serve and batch commands", data_parallel_size=1)
    | _refused("use `tensor_parallel_size`", pipeline_parallel_size=1)
    | _refused(
        "weights are not offloaded; use `quantization` or `tensor_parallel_size`",
        cpu_offload_gb=0,
        offload_group_size=0,
        offload_num_in_group=1,
        offload_prefetch_step=1,
        offload_params=set(),
    )
    | _refused("use `quantization`", "quantization_config")
    | _refused("use `adapter`, which merges one LoRA adapter", "max_loras max_lora_rank", enable_lora=False)
    | _refused(
        "a diffusion model drafts for itself; use a request's commit and threshold",
        "speculative_config spec_method spec_model spec_tokens",
    )
    | _refused("use `override_generation_config`", "diffusion_config", generation_config="auto")
    | _refused("use `chat_template`", "chat_template_config")
    | _refused("edit config.json in a copy of the model's folder", hf_overrides={})
    | _refused("set HF_TOKEN", "hf_token")
    | _refused("set HF_HUB_CACHE", "download_dir")
    | _refused("leave it out; prompts may still be token ids", skip_tokenizer_init=False, tokenizer_mode="auto")
    | _refused(
        "nothing is fetched, and images keep the model's resolution; send data URLs",
        "allowed_media_domains",
        allowed_local_media_path="",
        mm_processor_kwargs={},
    )
    | _refused("models only generate; to classify, use typed decisions", "pooler_config", runner="auto", convert="auto")
    | _refused("models only generate; leave it out", task="generate")
    | _refused("use the bench command, or torch.profiler", "profiler_config")
    | _refused(
        "there is nothing like it; leave it out",
        "kv_transfer_config",
        enable_return_routed_experts=False,
        return_sampling_mask=False,
    )
    | _refused("use max_open_blocks in a request, or in `override_generation_config`", "buffer_size")  # Diffulex's
)

# Of its `SamplingParams`.
SAMPLING = (
    _ignored("the text is always there, as the tokenizer decodes it", "detokenize spaces_between_special_tokens")
    | _ignored("it tunes a part of vLLM, and changes no answer", "skip_clone stream_interval skip_reading_prefix_cache")
    | _refused("use `structured_outputs`", "guided_decoding")
    | _refused("use `n` with `logprobs`, and choose by cumulative_logprob", best_of=1)
    | _refused("cut the prompt's token ids yourself", "truncate_prompt_tokens")
    | _refused("give the classes to LLM, and their settings in `extra_args`", logits_processors=[])
    | _refused("outputs are cumulative; use the report argument of stream()", "output_kind")
    | _refused(
        "use `logprobs` or `prompt_logprobs`",
        "logprob_token_ids prompt_logprob_token_ids prompt_logprob_start",
        flat_logprobs=False,
    )
    | _refused("use `thinking` and `max_tokens`", "thinking_token_budget")
    | _refused("use `repetition_penalty`", "repetition_detection")
    | _refused(
        "there is nothing like it; leave it out",
        "trace_decode_token_ids",
        watermarking=False,
        routed_experts_prompt_start=0,
    )
    | _refused("use `max_open_blocks`", "buffer_size")  # Diffulex's
)

# Of `LLM.generate` and `LLM.chat`.
CALL = (
    _refused("give LLM an `adapter`", "lora_request")
    | _refused("requests run in the order of their prompts", priority=0)
    | _refused("tokenize with get_tokenizer(), and pass the ids as prompts", "prompt_token_ids", tokenization_kwargs={})
    | _refused("images keep the model's resolution", mm_processor_kwargs={})
    | _refused("a template gets text as a string, and parts only beside images", chat_template_content_format="auto")
)

# Of `vllm serve`.
SERVER = (
    _ignored("tool calls are read by the chat template's format", "tool_call_parser", "enable_auto_tool_choice")
    | _ignored(
        "requests are logged only with `log_requests`",
        "uvicorn_log_level max_log_len",
        "disable_log_requests disable_uvicorn_access_log",
    )
    | _ignored("it is always on", switches="enable_request_id_headers enable_prompt_tokens_details")
    | _refused("use `adapter`, which merges one LoRA adapter", "lora_modules")
    | _refused("use `override_generation_config` with thinking, or `chat_template`", "default_chat_template_kwargs")
    | _refused("use --replicas", api_server_count=1)
    | _refused("put a reverse proxy in front", "ssl_keyfile ssl_certfile root_path uds middleware")
    | _refused(
        "`allowed_origins` allows every method and header, and no cookies",
        allowed_methods=["*"],
        allowed_headers=["*"],
        allow_credentials=False,
    )
    | {"chat_template_content_format": CALL["chat_template_content_format"]}
)

# Fields of a request's body, from OpenAI, vLLM and others. They would change the reply, so they cannot be ignored.
BODY = (
    _refused("use structured_outputs", "guided_json guided_regex guided_choice guided_grammar")
    | _refused("use structured_outputs", "grammar json_schema regex ebnf structural_tag")
    | _refused("use tools and tool_choice", "functions function_call", [], "none")
    | _refused("nothing is stored, so send the whole conversation", "previous_response_id conversation")
    | _refused("send the whole conversation", "previous_input_messages context_management", [])
    | _refused("put its fields in the body itself", "extra_body sampling_params generation_config options", {})
    | _refused("put its fields in the body itself", sampler_config={})
    | _refused("use extra_args", "vllm_xargs logits_processors", {}, [])
    | _refused("use reasoning_effort", "reasoning thinking_token_budget thinking_budget")
    | _refused("start the server with --adapter", "lora_request")
    | _refused("use thinking", "enable_thinking")
    | _refused("use temperature, where 0 is greedy", "do_sample")
    | _refused("send a message whose role is system", "system")
    | _refused("use commit: origin is 'ancestral', and the others are 'static' with rank_by", "alg")
    | _refused("positions are never drawn by their confidence; use commit and rank_by", alg_temp=0)
    | _refused("use approximate_cache", dual_cache=False)
    | _refused("use min_tokens", logits_eos_inf=False)
    | _refused("the model's own is used, so leave it out", "mask_id mask_token_id")
    | _refused("use stop_token_ids", "eos_id eos_token_id")
    | _refused("use temperature", "t_min t_max")
    # These have nothing to take their place.
    | _refused("", "confidence_eos_eot_inf stochastic_transfer use_block_cache", False)
    | _refused("", "num_beams length_penalty typical_p", 1)
    | _refused("", "top_a mirostat no_repeat_ngram_size", 0)
    | _refused("", "use_beam_search background enable_response_messages", False)
    | _refused("", "return_tokens_as_token_ids return_token_offsets return_token_strs", False)
    | _refused("", "return_prompt_text return_weight_versions return_mm_kwargs", False)
    | _refused("", include_reasoning=True, modalities=["text"], verbosity="medium", truncation="disabled", documents=[])
    | _refused("", "mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params", {})
    | _refused("", "audio moderation web_search_options prompt_embeds")
)

# Our settings, each with its names in transformers, llama.cpp, Anthropic's API and the diffusion models' own scripts.
_OTHER_NAMES = {
    "max_tokens": "max_new_tokens max_length gen_length n_predict num_predict max_gen_len",
    "steps": "denoising_steps num_steps num_inference_steps diffusion_steps max_denoising_steps steps_per_block",
    "block_size": "block_length bd_size canvas_length",
    "sub_block_size": "small_block_size",
    "commit": "remasking remasking_strategy",
    "threshold": "thresh skip_threshold accept_threshold dynamic_threshold",
    "open_block_threshold": "block_add_threshold add_block_threshold",
    "semi_complete_threshold": "decoded_token_threshold",
    "edit_threshold": "editing_threshold",
    "entropy_bound": "eb_threshold",
    "max_edit_steps": "max_post_steps",
    "min_tokens_per_step": "num_to_transfer",
    "cfg_scale": "cfg guidance_scale",
    "stop": "stop_sequences stop_sequence stop_words",
    "stop_token_ids": "stopping_criteria_idx stop_ids",
    "include_stop_str_in_output": "include_stop_str",
    "temperature": "temp",
    "seed": "random_seed",
    "repetition_penalty": "repeat_penalty",
    "n": "num_return_sequences",
}
SYNONYMS = {other: ours for ours, others in _OTHER_NAMES.items() for other in others.split()}


def without_foreign(values: Mapping[str, Any], foreign: Mapping[str, Foreign]) -> dict[str, Any]:
    """Drops the foreign arguments that are ignored or harmless, and refuses the others."""
    for name, value in values.items():
        if (known := foreign.get(name)) and not known.ignored and value not in (None, *known.harmless):
            raise ParameterError(name, f"{name} cannot be honoured: {known.note}")
    return {name: value for name, value in values.items() if name not in foreign}


def meant_by(name: str, known: frozenset[str]) -> str | None:
    """The known name that this one most likely stands for. `team` is not `stream`, nor `prompt_id` `prompt`."""
    return _nearest(name, known) if len(name) <= 64 else None


@lru_cache(maxsize=1024)  # the search is slow, and a gateway adds the same fields to every request
def _nearest(name: str, known: frozenset[str]) -> str | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name.strip()).lower()
    if SYNONYMS.get(name) in known:
        return SYNONYMS[name]
    near = difflib.get_close_matches(name, known, 1, 0.81) or sorted(other for other in known if _is_slip(name, other))
    return near[0] if near else None


def _is_slip(name: str, other: str) -> bool:
    """Whether one letter is wrong, or the letters are out of order. In a short name, difflib misses that."""
    return len(name) == len(other) > 3 and (sorted(name) == sorted(other) or sum(map(str.__ne__, name, other)) == 1)
