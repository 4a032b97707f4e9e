"""Request bodies are read and answered without a server."""

import copy
import json
from dataclasses import replace

import pytest

from tests.support import DATA, SDAR, drain, edited_copy, tiny_llm
from unmask import ParameterError, SamplingParams
from unmask.config.foreign import BODY, SYNONYMS
from unmask.config.options import options_of
from unmask.engine.output.records import Logprob
from unmask.protocol.errors import error_response
from unmask.protocol.fields import ENDPOINT_FIELDS, Fields
from unmask.protocol.limits import MAX_TOOLS
from unmask.protocol.logprobs import chat_logprobs
from unmask.protocol.parse import parse_request
from unmask.protocol.tools.use import ToolUse


@pytest.fixture(scope="module")
def llm():
    return tiny_llm(num_pages=64)


def test_a_body_is_answered_offline_and_left_as_it_was(llm):
    body = {"messages": [{"role": "developer", "content": [{"type": "text", "text": "hi"}]}], "seed": 1}
    body |= {"max_completion_tokens": 5, "logprobs": True, "chat_template_kwargs": {"enable_thinking": False}}
    original = copy.deepcopy(body)
    call = parse_request("/v1/chat/completions", body, llm.inputs, "tiny")
    assert body == original
    assert call.params == SamplingParams(seed=1, max_tokens=5, logprobs=0, thinking=False)
    assert call.requests[0].prompt.text == "<|im_start|>system\nhi<|im_end|>\n<|im_start|>assistant\n"
    outputs = llm.generate(call.requests[0].prompt, call.params)
    response = call.response("id-1", outputs)
    assert (response["id"], response["model"], response["object"]) == ("id-1", "tiny", "chat.completion")
    assert response["choices"][0]["message"] == {"role": "assistant", "content": outputs[0].outputs[0].text}


def test_another_url_is_refused(llm):
    with pytest.raises(ParameterError) as refusal:
        parse_request("/v1/embeddings", {}, llm.inputs, "tiny")
    status, body = error_response(refusal.value)
    assert (status, body["error"]["param"]) == (400, "url")


def test_no_sampling_field_is_listed_as_not_offered():
    assert {spec.name for spec in options_of(SamplingParams)}.isdisjoint([*BODY, *ENDPOINT_FIELDS, *SYNONYMS])


def test_logprobs_that_are_not_finite_still_make_strict_json(llm):
    entry = {1: Logprob(float("nan"), None, "a"), 2: Logprob(float("-inf"), 1, "b")}
    assert json.dumps(chat_logprobs([entry], 2, llm.prompts.tokenizer), allow_nan=False).count("-9999.0") == 3


def test_prompt_tokens_are_bounded_over_all_answers(tmp_path):
    folder = edited_copy(SDAR, tmp_path / "long", {"max_position_embeddings": 8192})
    engine = tiny_llm(folder, max_model_len=8192, num_pages=8).engine
    with pytest.raises(ParameterError, match="counting each prompt n times"):
        parse_request("/v1/completions", {"prompt": [[5] * 4097] * 8, "n": 128}, engine.input_processor, "tiny")


def chat(engine, defaults=None, **fields):
    body = {"messages": [{"role": "user", "content": "hi"}]} | fields
    return parse_request("/v1/chat/completions", body, engine.input_processor, "tiny", defaults)


@pytest.mark.parametrize(("num_pages", "block_size", "total"), [(64, 4, 400), (20, 4, 320), (20, 48, 288)])
def test_a_turn_with_no_limit_runs_as_far_as_the_context_and_the_pool_allow(num_pages, block_size, total):
    llm = tiny_llm(max_model_len=400, num_pages=num_pages)
    call = chat(llm.engine, ignore_eos=True, block_size=block_size, commit="static", steps=1)
    params = replace(call.params, max_tokens=call.requests[0].params.max_tokens)
    assert call.usage(llm.generate(call.requests[0].prompt, params))["total_tokens"] == total


@pytest.mark.parametrize("model", ["demo", DATA / "dream"], ids=["its own", "bidirectional"])
def test_a_turn_keeps_a_length_that_is_part_of_how_the_model_decodes(model):
    engine = tiny_llm(model, num_pages=64).engine
    assert chat(engine).requests[0].params.max_tokens == engine.scheme.defaults.max_tokens


def test_a_turn_with_no_limit_stays_within_the_limit_on_logprobs(llm):
    assert chat(llm.engine, n=128, logprobs=True, top_logprobs=63).requests[0].params.max_tokens == 128


def test_defaults_fill_in_only_what_a_body_leaves_out_in_every_spelling(llm):
    defaults = {"max_tokens": 1000, "thinking": True, "logprobs": 2}
    usable = defaults | {"thinking": False}  # this model cannot think
    assert chat(llm.engine, usable).params == SamplingParams(**usable)
    call = chat(llm.engine, defaults, max_completion_tokens=3, reasoning_effort="none", logprobs=False)
    assert call.params == SamplingParams(max_tokens=3, thinking=False)


def test_descriptions_do_not_count_towards_the_size_of_the_tools_grammar(llm):
    described = {"type": "string", "description": "An argument. " * 20}
    parameters = {"type": "object", "properties": dict.fromkeys(["description", *"abcde"], described)}
    functions = ({"name": f"f{n}", "parameters": parameters, "strict": True} for n in range(MAX_TOOLS))
    body = {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": "required"}
    params = ToolUse(Fields(body), llm.inputs).constrain(SamplingParams())
    assert params.structured_outputs.grammar.count('"description":{"type":"string"}') == MAX_TOOLS
    assert "description" in described  # The model is still shown it.


def test_a_reply_has_the_ids_of_the_prompt_that_ran_when_thinking_changes_it():
    llm = tiny_llm(chat_template="{{ messages[0].content }}{{ ' Think.' if enable_thinking }}")
    call = chat(llm.engine, thinking=True, return_token_ids=True, max_tokens=1)
    llm.engine.add(*call.requests)
    reply = call.response("id", list(drain(llm.engine).values()))
    assert llm.prompts.tokenizer.decode(reply["prompt_token_ids"]) == "hi Think."
