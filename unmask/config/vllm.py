"""vLLM's arguments that are not options here: those that change no answer, and what to use in place of the rest."""

from typing import Any

from unmask.config.options import Foreign


def _ignored(reason: str, names: str = "", switches: str = "") -> dict[str, Foreign]:
    with_values = dict.fromkeys(names.split(), Foreign(reason, None))
    return with_values | dict.fromkeys(switches.split(), Foreign(reason, None, is_switch=True))


def _refused(instead: str, names: str = "", **idle: Any) -> dict[str, Foreign]:
    """A keyword gives the value with which an argument asks for nothing. None never asks for anything."""
    with_idle = {name: Foreign(instead, (None, value), isinstance(value, bool)) for name, value in idle.items()}
    return dict.fromkeys(names.split(), Foreign(instead, (None,))) | with_idle


ENGINE = (
    _ignored("no code from a checkpoint ever runs", "code_revision", "trust_remote_code")
    | _ignored("nothing is logged for each step", switches="disable_log_stats use_tqdm_on_load")
    | _ignored(
        "it tunes a part of vLLM, and changes no answer",
        "swap_space compilation_config attention_config attention_backend max_seq_len_to_capture "
        "distributed_executor_backend structured_outputs_config guided_decoding_backend",
        "enable_chunked_prefill async_scheduling disable_custom_all_reduce enable_expert_parallel "
        "enable_extensible_kv_cache",
    )
    | _ignored("the limits are fixed", "max_logprobs limit_mm_per_prompt")
    | _ignored("thoughts are parted by the chat template's tags", "reasoning_parser")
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
        enable_sleep_mode=False,
        enable_return_routed_experts=False,
        return_sampling_mask=False,
    )
    | _refused("use max_open_blocks in a request, or in `override_generation_config`", "buffer_size")  # Diffulex's
)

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
