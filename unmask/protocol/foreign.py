"""Fields that are not ours: other servers' features, misspellings, and what gateways add."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

logger = logging.getLogger("unmask.server.fields")  # `unmask serve` shows INFO only under unmask.server

MAX_LOGGED = 256  # names; a client that invents them must not fill the log or the memory
_logged: set[str] = set()


@dataclass(frozen=True, slots=True)
class Lacking:
    idle: tuple[Any, ...]  # the values that ask for nothing; clients send those without being told to
    instead: str


def _lacking(names: str, *idle: Any, instead: str = "") -> dict[str, Lacking]:
    return dict.fromkeys(names.split(), Lacking(idle, instead))


# What OpenAI, vLLM and others offer that would change the answer or the reply, and so must not be ignored.
# vLLM's sampling parameters are in `from_vllm`.
NOT_OFFERED = (
    _lacking("guided_json guided_regex guided_choice guided_grammar", instead="use structured_outputs")
    | _lacking("grammar json_schema regex ebnf structural_tag", instead="use structured_outputs")
    | _lacking("functions function_call", [], "none", instead="use tools and tool_choice")
    | _lacking("previous_response_id conversation", instead="nothing is stored, so send the whole conversation")
    | _lacking("previous_input_messages context_management", [], instead="send the whole conversation")
    | _lacking("extra_body sampling_params generation_config options", {}, instead="put its fields in the body itself")
    | _lacking("vllm_xargs logits_processors", {}, [], instead="use extra_args")
    | _lacking("reasoning thinking_token_budget thinking_budget", instead="use reasoning_effort")
    | _lacking("lora_request", instead="start the server with --adapter")
    | _lacking("enable_thinking", instead="use thinking")
    | _lacking("do_sample", instead="use temperature, where 0 is greedy")
    | _lacking("system", instead="send a message whose role is system")
    | _lacking("alg", instead="use commit: origin is 'ancestral', and the others are 'static' with rank_by")
    | _lacking("alg_temp", 0, instead="positions are never drawn by their confidence; use commit and rank_by")
    | _lacking("dual_cache", False, instead="use approximate_cache")
    | _lacking("logits_eos_inf", False, instead="use min_tokens")
    | _lacking("confidence_eos_eot_inf stochastic_transfer use_block_cache", False)
    | _lacking("mask_id mask_token_id", instead="the model's own is used, so leave it out")
    | _lacking("eos_id eos_token_id", instead="use stop_token_ids")
    | _lacking("sampler_config", {}, instead="put its fields in the body itself")
    | _lacking("t_min t_max", instead="use temperature")
    | _lacking("num_beams length_penalty typical_p", 1)
    | _lacking("top_a mirostat no_repeat_ngram_size", 0)
    | _lacking("use_beam_search background enable_response_messages", False)
    | _lacking("return_token_ids return_tokens_as_token_ids return_token_offsets return_token_strs", False)
    | _lacking("return_prompt_text return_weight_versions return_mm_kwargs", False)
    | _lacking("include_reasoning", True)
    | _lacking("modalities", ["text"])
    | _lacking("verbosity", "medium")
    | _lacking("truncation", "disabled")
    | _lacking("documents", [])
    | _lacking("mm_processor_kwargs media_io_kwargs kv_transfer_params ec_transfer_params", {})
    | _lacking("audio moderation web_search_options prompt_embeds")
)
# Beside the decoding settings. One endpoint does not ignore another's.
ENDPOINT_FIELDS = frozenset(
    {"prompt", "suffix", "echo", "messages", "input", "instructions", "stream", "stream_options", "top_logprobs"}
    | {"max_completion_tokens", "max_output_tokens", "response_format", "reasoning_effort", "add_special_tokens"}
    | {"tools", "tool_choice", "parallel_tool_calls", "chat_template", "chat_template_kwargs"}
    | {"add_generation_prompt", "continue_final_message"}
)
# Our settings under the names of transformers, llama.cpp, Anthropic and the diffusion models' own scripts.
SYNONYMS = {
    **dict.fromkeys(["max_new_tokens", "max_length", "gen_length", "n_predict", "num_predict"], "max_tokens"),
    **dict.fromkeys(["denoising_steps", "num_steps", "num_inference_steps"], "steps"),
    **dict.fromkeys(["diffusion_steps", "max_denoising_steps", "steps_per_block"], "steps"),
    **dict.fromkeys(["block_length", "bd_size", "canvas_length"], "block_size"),
    **dict.fromkeys(["thresh", "skip_threshold", "accept_threshold", "dynamic_threshold"], "threshold"),
    **dict.fromkeys(["block_add_threshold", "add_block_threshold"], "open_block_threshold"),
    **dict.fromkeys(["stopping_criteria_idx", "stop_ids"], "stop_token_ids"),
    "decoded_token_threshold": "semi_complete_threshold",
    "editing_threshold": "edit_threshold",
    "eb_threshold": "entropy_bound",
    "max_post_steps": "max_edit_steps",
    "num_to_transfer": "min_tokens_per_step",
    "small_block_size": "sub_block_size",
    **dict.fromkeys(["stop_sequences", "stop_sequence", "stop_words"], "stop"),
    "max_gen_len": "max_tokens",
    "cfg": "cfg_scale",
    "include_stop_str": "include_stop_str_in_output",
    "temp": "temperature",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "remasking": "commit",
    "num_return_sequences": "n",
    "guidance_scale": "cfg_scale",
    "remasking_strategy": "commit",
}


def meant_by(name: str, known: Collection[str]) -> str | None:
    """The known name that this one most likely stands for. `team` is not `stream`, nor `prompt_id` `prompt`."""
    if len(name) > 64:
        return None
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name.strip()).lower()
    if SYNONYMS.get(name) in known:
        return SYNONYMS[name]
    near = difflib.get_close_matches(name, known, 1, 0.81) or sorted(other for other in known if _is_slip(name, other))
    return near[0] if near else None


def log_ignored(names: Iterable[str]) -> None:
    """Each name once, and never its value. What does not look like a name may be a user's text."""
    for name in names:
        shown = name if re.fullmatch(r"[\w.\[\]-]{1,80}", name, re.ASCII) else "(not a plain name)"
        if shown not in _logged and len(_logged) < MAX_LOGGED:
            _logged.add(shown)
            logger.info("ignoring the request field %s, here and in later requests", shown)


def _is_slip(name: str, other: str) -> bool:
    """One wrong letter, or letters out of order, which leave a short name too unlike the right one for difflib."""
    return len(name) == len(other) > 3 and (sorted(name) == sorted(other) or sum(map(str.__ne__, name, other)) == 1)
