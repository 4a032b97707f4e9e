"""The table and the examples of "Coming from vLLM" are true."""

import inspect
import re
import shlex
from pathlib import Path

import pytest

from tests.cli.support import serve_options
from unmask import LLM, EngineConfig, ParameterError, SamplingParams, from_vllm
from unmask.config.options import construct, flag_of, options_of
from unmask.engine.inputs.messages import for_template

PAGE = (Path(__file__).parents[1] / "docs" / "vllm.md").read_text()
# The named arguments of vLLM 0.36's `LLM` and `LLM.chat`, and the settings of its `SamplingParams`.
VLLM = {
    "LLM": "model runner convert tokenizer tokenizer_mode skip_tokenizer_init trust_remote_code "
    "allowed_local_media_path allowed_media_domains tensor_parallel_size dtype quantization revision "
    "tokenizer_revision chat_template chat_template_config seed gpu_memory_utilization cpu_offload_gb "
    "offload_group_size offload_num_in_group offload_prefetch_step offload_params enforce_eager "
    "enable_return_routed_experts return_sampling_mask disable_custom_all_reduce hf_token hf_overrides "
    "mm_processor_kwargs pooler_config structured_outputs_config profiler_config attention_config "
    "kv_cache_memory_bytes enable_extensible_kv_cache compilation_config quantization_config logits_processors "
    "spec_method spec_model spec_tokens",
    "chat": "messages sampling_params use_tqdm lora_request priority chat_template chat_template_content_format "
    "add_generation_prompt continue_final_message tools chat_template_kwargs tokenization_kwargs mm_processor_kwargs",
    "SamplingParams": "n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k "
    "min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs "
    "prompt_logprob_token_ids prompt_logprob_start logprob_token_ids flat_logprobs detokenize skip_special_tokens "
    "spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval skip_clone "
    "structured_outputs logit_bias allowed_token_ids extra_args bad_words skip_reading_prefix_cache "
    "thinking_token_budget repetition_detection routed_experts_prompt_start trace_decode_token_ids",
}
TURN = [{"role": "user", "content": "sort 2 1"}]
KNOWN = {
    "LLM": from_vllm.ENGINE,
    "chat": from_vllm.CALL,
    "SamplingParams": from_vllm.SAMPLING,
    "serve": from_vllm.SERVER,
}


def read_table():
    """{what takes them: {argument: status}}"""
    table = {}
    for of, status, names in re.findall(r"^\| `(\w+)` \| (works|ignored|refused) \|(.*)\|$", PAGE, re.M):
        for name in re.findall("`(?:--)?(.*?)`", names):
            table.setdefault(of, {})[name.replace("-", "_")] = status
    return table


TABLE = read_table()


def marked(of, status):
    return {name for name, own in TABLE[of].items() if own == status}


def test_it_lists_all_of_vllms_arguments_and_all_that_we_know():
    for of, foreign in KNOWN.items():
        assert {*VLLM.get(of, "").split(), *foreign} - TABLE[of].keys() <= {"buffer_size"}


@pytest.mark.parametrize(("of", "cls"), [("LLM", EngineConfig), ("SamplingParams", SamplingParams)])
def test_the_python_arguments_do_as_marked(of, cls):
    assert marked(of, "works") <= {spec.name for spec in options_of(cls)}
    for name in marked(of, "ignored"):
        assert cls(**{name: 7}) == construct(cls, {name: True}) == cls()
    for name in marked(of, "refused"):
        assert cls(**{name: None}) == cls()
        with pytest.raises(ParameterError) as caught:
            LLM(**{name: 7}) if of == "LLM" else cls(**{name: 7})
        assert str(caught.value) == f"{name} cannot be honoured: {KNOWN[of][name].note}"


def test_a_calls_arguments_do_as_marked():
    llm = LLM(device="cpu")
    assert marked("chat", "works") <= inspect.signature(llm.chat).parameters.keys()
    assert llm.chat(TURN, **dict.fromkeys(marked("chat", "refused")))[0].outputs[0].text == "1 2"
    for name in marked("chat", "refused"):
        with pytest.raises(ParameterError) as caught:
            llm.chat(TURN, **{name: 7})
        assert str(caught.value) == f"{name} cannot be honoured: {from_vllm.CALL[name].note}"


def test_the_flags_do_as_marked(tmp_path, capsys):
    def config(name):
        (file := tmp_path / "serve.yaml").write_text(f"{name}: 7")
        return "--config", file

    plain = serve_options()
    values = {"host": ["::1"], "allowed_origins": ["*"], "config": [config("port")[1]]}
    for name in marked("serve", "works"):
        value = [] if name.startswith(("enable", "trust")) else values.get(name, [7])
        assert serve_options(flag_of(name), *value) not in (None, plain), name
    ignored = [f"{flag_of(name)}=7" for of in ("LLM", "serve") for name in marked(of, "ignored")]
    ignored.remove("--served-model-name=7")  # the server's own
    assert serve_options(*ignored) == plain
    for name in marked("serve", "refused"):
        assert serve_options(*config(name)) is None
        note = re.sub(r"`(\w+)`", lambda option: flag_of(option[1]), from_vllm.SERVER[name].note)
        assert capsys.readouterr().err.endswith(f"{flag_of(name)} cannot be honoured: {note}\n")


@pytest.mark.parametrize(
    ("cls", "name", "hint"),
    [
        (EngineConfig, "buffer_size", "max_open_blocks"),
        (SamplingParams, "buffer_size", "max_open_blocks"),
        (EngineConfig, "temperature", "override_generation_config"),
        (EngineConfig, "decode_context_parallel_size", "no option '[^;]*$"),
    ],
)
def test_a_name_that_only_looks_like_one_of_ours_is_not_sent_there(cls, name, hint):
    with pytest.raises(ParameterError, match=hint):
        construct(cls, {name: 2})


def test_the_examples_run(capsys):
    example = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example)
    options = serve_options(*shlex.split(re.search("^unmask serve (.*)", PAGE, re.M)[1]))
    llm = LLM(**{spec.name: options[spec.name] for spec in options_of(EngineConfig)})
    assert llm.engine.input_processor.resolve(None).threshold == 0.8


def test_settings_clone_and_answers_say_that_they_have_finished():
    params = SamplingParams(max_tokens=2)
    longer = params.clone()
    longer.max_tokens = 8
    llm = LLM("demo")
    answers = [output.outputs[0] for _, output in llm.stream("reverse planet", longer, "drafts")]
    assert params.max_tokens == 2 and [answer.finished() for answer in answers[-2:]] == [False, True]


def test_offline_chats_take_the_turns_that_the_server_does():
    prompts = LLM("demo").prompts
    openai = [{"role": "developer", "content": "a"}, *TURN, {"role": "assistant", "content": None, "refusal": "no"}]
    plain = [{"role": "system", "content": "a"}, *TURN, {"role": "assistant", "content": ""}]
    assert for_template(openai[0], None) == plain[0]
    assert prompts.chat(openai + TURN).token_ids == prompts.chat(plain + TURN).token_ids
