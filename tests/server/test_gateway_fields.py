"""What gateways and vLLM's clients add to a request."""

import logging

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from tests.server.support import HELLO, QWEN_TEMPLATE, joined, serving, with_tool_format
from unmask import SamplingParams
from unmask.config.foreign import BODY
from unmask.protocol import fields as reader
from unmask.protocol.fields import SETTINGS

FIELDS = {"seed": 1, "max_tokens": 8}
LABELS = {"store": True, "service_tier": "flex", "metadata": {"a": "b"}, "user": "me", "priority": 3}
LABELS |= {"safety_identifier": "me", "prompt_cache_key": "k", "prompt_cache_retention": "24h"}
LABELS |= {"prompt_cache_options": {"mode": "implicit"}, "prediction": {"type": "content", "content": "hi"}}
GATEWAYS_OWN = ["litellm_call_id", "request_id", "session_id", "team", "tags", "prompt_id", "models", "timeout"]


def prompt_of(server, messages=HELLO, **fields):
    reply = server.http.post("/tokenize", json={"messages": messages, **fields}).json()
    return server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]


def test_fields_that_cannot_change_an_answer_are_ignored_and_logged_once(server, caplog, monkeypatch):
    monkeypatch.setattr(reader, "_logged", set())
    caplog.set_level(logging.INFO, "unmask")
    added = LABELS | dict.fromkeys(GATEWAYS_OWN, "private")
    assert server.chat(**FIELDS, **added).choices == server.chat(**FIELDS).choices
    chunks = server.complete(stream=True, stream_options={"include_obfuscation": True}, **FIELDS, **added)
    assert joined(chunks, lambda choice: choice.text) == [server.complete(**FIELDS).choices[0].text]
    logged = [record.args[0] for record in caplog.records if record.name == reader.logger.name]
    assert sorted(logged) == sorted([*added, "stream_options.include_obfuscation"]) and "private" not in caplog.text
    for turn in range(2):
        server.chat(**FIELDS, **{f"invented_{turn}_{n}": 1 for n in range(200)})
    assert caplog.text.count("ignoring") == reader.MAX_LOGGED


def test_of_openais_chat_fields_only_the_labels_are_ignored():
    handled = {"model", *SETTINGS, *reader.ENDPOINT_FIELDS, *BODY}
    assert CompletionCreateParamsBase.__annotations__.keys() - handled == LABELS.keys() - {"priority"}


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("treshold", "'threshold'"),
        ("maxTokens", "'max_tokens'"),
        ("topk", "'top_k'"),
        ("sotp", "'stop'"),
        ("seef", "'seed'"),
        ("steam", "'stream'"),
        ("respone_format", "'response_format'"),
        ("block_length", "'block_size'"),
        ("alg", "use commit"),
        ("alg_temp", "rank_by"),
        ("diffusion_steps", "'steps'"),
        ("max_denoising_steps", "'steps'"),
        ("max_post_steps", "'max_edit_steps'"),
        ("num_to_transfer", "'min_tokens_per_step'"),
        ("skip_threshold", "'threshold'"),
        ("small_block_size", "'sub_block_size'"),
        ("block_add_threshold", "'open_block_threshold'"),
        ("decoded_token_threshold", "'semi_complete_threshold'"),
        ("guided_json", "use structured_outputs"),
        ("repetition_detection", "repetition_penalty"),
        ("extra_body", "in the body itself"),
        ("return_token_offsets", "not offered"),
    ],
)
def test_a_misspelling_or_a_feature_that_we_lack_is_refused_with_its_cure(server, name, cure):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(**{name: 1})
    assert refusal.value.param == name and cure in refusal.value.body["message"]


def test_reasoning_effort_is_ignored_by_a_model_that_does_not_think(server):
    for ask in (server.chat, server.complete):
        assert ask(reasoning_effort="high", **FIELDS).choices == ask(**FIELDS).choices


def test_text_parts_are_joined_by_line_breaks_in_every_front_end(server, offline):
    asked = [{"type": "text", "text": "First."}, {"type": "text", "text": "Second."}]
    refused = [{"type": "refusal", "refusal": "No."}]
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": refused}]
    plain = [{"role": "user", "content": "First.\nSecond."}, {"role": "assistant", "content": "No."}]
    assert prompt_of(server, messages) == offline.prompts.chat(messages).text == offline.prompts.chat(plain).text


def test_a_chat_can_continue_its_last_message_and_keep_its_stop_string(server, offline):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, messages, add_generation_prompt=False).endswith("Well,<|im_end|>\n")
    ending = {"add_generation_prompt": False, "continue_final_message": True}
    assert prompt_of(server, messages, **ending).endswith("Well,")
    fields = {"seed": 1, "max_tokens": 100, "stop": list("etaoin"), "include_stop_str_in_output": True}
    answer = offline.chat(messages, SamplingParams(**fields), **ending)[0].outputs[0]
    assert answer.text.endswith(answer.stop_reason)
    assert server.chat(messages, **fields, **ending).choices[0].message.content == answer.text
    assert joined(server.chat(messages, True, **fields, **ending), lambda c: c.delta.content) == [answer.text]


def test_a_requests_template_needs_the_servers_leave_and_runs_sandboxed(server, tmp_path):
    template = "{{ messages[0].content | upper }}{{ mark }} {{ enable_thinking }} {{ reasoning_effort }}"
    with pytest.raises(openai.BadRequestError, match="--trust-request-chat-template"):
        server.chat(chat_template=template)
    with serving(with_tool_format("gemma", tmp_path / "model"), trust_request_chat_template=True) as trusting:
        fields = {"chat_template": template, "chat_template_kwargs": {"mark": "!"}}
        assert prompt_of(trusting, **fields, reasoning_effort="low") == "HELLO THERE! True low"
        assert trusting.chat(max_tokens=1, **fields).usage.prompt_tokens == len("HELLO THERE!  ")
        forced = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
        choice = trusting.chat(chat_template=QWEN_TEMPLATE, logprobs=True, max_tokens=11, **forced).choices[0]
        assert "".join(entry.token for entry in choice.logprobs.content) == "<tool_call>"  # Qwen's, not the model's
        for bad in ("{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{% if %}", "{{ 1 / 0 }}", "{{" * 2**17, ""):
            with pytest.raises(openai.BadRequestError):
                trusting.chat(chat_template=bad)
        assert prompt_of(trusting).count("hello there") == 1
