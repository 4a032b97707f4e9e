"""Bad input gets a 4xx that names the field, and disturbs nobody."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.support import HELLO, serving
from unmask import SamplingParams
from unmask.config.options import options_of
from unmask.protocol import limits

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {TEXT: {"prompt": "hi", "max_tokens": 2}, CHAT: {"messages": HELLO, "max_tokens": 2}}
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


REFUSED = [
    *((TEXT, {"prompt": prompt}, "prompt") for prompt in (None, "", [], [[]], 3, [1.5], [True], [999], {"a": 1})),
    (TEXT, {"prompt": ["fine", [-1]]}, "prompt"),
    (TEXT, {"prompt": "\ud800"}, "prompt"),
    (TEXT, {"prompt": ["a"] * 1025}, "prompt"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
    (TEXT, {"cache_salt": "\ud800"}, "cache_salt"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"temperture": 1}, "temperture"),
    (TEXT, {"max_tokens": 0}, "max_tokens"),
    (TEXT, {"n": 129}, "n"),
    (TEXT, {"n": 128, "logprobs": 64, "max_tokens": 200}, "logprobs"),
    (TEXT, {"stop": ["a"] * 65}, "stop"),
    (TEXT, {"stop": "a" * 1025}, "stop"),
    (TEXT, {"stop_token_ids": [1] * 1025}, "stop_token_ids"),
    (TEXT, {"metadata": nested(65)}, "metadata"),
    (TEXT, {"stream": "yes"}, "stream"),
    (TEXT, {"stream": True, "stream_options": {"include_usag": True}}, "stream_options.include_usag"),
    (TEXT, {"stream_options": {"include_drafts": True}}, "stream_options.include_drafts"),
    (TEXT, {"stream": True, "block_size": 2**20, "max_open_blocks": 2, "commit": "refine"}, "max_open_blocks"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"echo": True, "logprobs": 1}, "echo"),
    (TEXT, {"frequency_penalty": 2.5}, "frequency_penalty"),
    (TEXT, {"logit_bias": {"5": 101}}, "logit_bias"),
    (TEXT, {"allowed_token_ids": [5] * 20000}, "allowed_token_ids"),
    (TEXT, {"bad_words": ["a" * 129]}, "bad_words"),
    (TEXT, {"best_of": 2}, "best_of"),
    *((CHAT, {"messages": messages}, "messages") for messages in (None, [], "hi", HELLO * 4097)),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "robot", "content": "hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [*HELLO, {"role": "user"}]}, "messages[1].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": calling("[1]")}, "messages[0].tool_calls[0].function.arguments"),
    (CHAT, {"messages": calling('{"a": ' + "[" * 5000)}, "messages[0].tool_calls[0].function.arguments"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "response_format"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs"),
    (TEXT, {"structured_outputs": "a"}, "structured_outputs"),
    (CHAT, {"tools": [TOOL]}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": ["any"]}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    (CHAT, {"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    (CHAT, {"tools": [TOOL, TOOL], "tool_choice": "required"}, "tools[1].function.name"),
    (CHAT, {"tools": [{"function": {"name": 'a"b'}}], "tool_choice": "required"}, "tools[0].function.name"),
    (CHAT, {"tools": [{"function": {"name": "f", "strict": 1}}]}, "tools[0].function.strict"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (CHAT, {"suffix": "end"}, "suffix"),
    (CHAT, {f"field{n}": 1 for n in range(257)}, "body"),
    (TEXT, {"tools": [TOOL]}, "tools"),
    ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 3}, "max_completion_tokens"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
    (CHAT, {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs.tokenize"),
    ("/tokenize", {"prompt": 1}, "prompt"),
    ("/detokenize", {"tokens": ["a"]}, "tokens"),
    ("/detokenize", {"tokens": [2**40]}, "tokens"),
]


def post(server, url, fields):
    return server.http.post(url, content=json.dumps(GOOD.get(url, {}) | fields))


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and 0 < len(error["message"]) < 500
    return error


@pytest.mark.parametrize(("url", "fields", "param"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_bad_field_is_refused_by_name(server, url, fields, param):
    assert refusal(post(server, url, fields))["param"] == param


@pytest.mark.parametrize(
    "raw",
    [b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, b"9" * 5000, b'{"prompt": [%s1]}' % (b"1," * 2**20)],
    ids=lambda raw: str(raw[:12]),
)
def test_a_body_that_is_no_usable_object_is_refused(server, raw):
    assert refusal(server.http.post(TEXT, content=raw))["param"] == "body"


def test_a_number_that_the_reply_could_not_repeat_is_refused(server):
    fields = {"state": "s", "questions": {"q": {"type": "score", "criteria": [float("nan"), 1]}}}
    assert "not finite" in refusal(post(server, "/v1/systemone", fields), 422)["message"]


def test_a_byte_order_mark_changes_nothing(server):
    assert server.http.post(TEXT, content=json.dumps(GOOD[TEXT]).encode("utf-8-sig")).status_code == 200


def test_a_huge_body_is_refused_unread_or_once_it_passes_the_limit(server):
    with server.send_raw({}, length=limits.MAX_BODY_BYTES + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    pieces = (b" " * 2**20 for _ in range(limits.MAX_BODY_BYTES // 2**20 + 1))
    assert refusal(server.http.post(TEXT, content=pieces), 413)["param"] == "body"


@pytest.mark.parametrize(
    ("url", "fields", "param"),
    [
        (TEXT, {"prompt": [5] * 256}, "prompt"),
        (TEXT, {"prompt": [5] * 250, "max_tokens": 7, "stream": True}, "max_tokens"),
        (CHAT, {"messages": HELLO * 100}, "messages"),
        (CHAT, {"max_tokens": None, "max_completion_tokens": 256}, "max_completion_tokens"),
    ],
)
def test_a_request_past_the_context_is_refused_in_the_words_that_gateways_know(server, url, fields, param):
    error = refusal(post(server, url, fields))
    assert (error["param"], error["code"]) == (param, "context_length_exceeded")
    assert "This model's maximum context length is 256" in error["message"]


@pytest.mark.parametrize("max_tokens", [6, None])
def test_a_request_may_fill_the_context(server, max_tokens):
    assert server.complete([5] * 250, max_tokens=max_tokens, ignore_eos=True).usage.total_tokens == 256


def test_other_models_paths_and_methods_get_the_same_shape(server):
    assert refusal(post(server, TEXT, {"model": "other"}), 404)["code"] == "model_not_found"
    assert refusal(server.http.get("/v1/models/some/other"), 404)["code"] == "model_not_found"
    refusal(server.http.post("/v1/embeddings"), 404)
    refusal(server.http.get(TEXT), 405)


def test_nulls_and_neutral_values_ask_for_nothing(server):
    neutral = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "repetition_penalty": 1.0}
    neutral |= {"response_format": {"type": "text"}, "stop": None, "tools": [], "user": "me", "unheard_of": None}
    assert server.complete(max_tokens=1, add_special_tokens=True) and server.chat(
        max_tokens=1, add_special_tokens=False
    )
    assert server.chat(seed=1, max_tokens=8, **neutral).choices == server.chat(seed=1, max_tokens=8).choices


@pytest.mark.slow
def test_no_value_of_any_field_causes_a_5xx_or_disturbs_another_stream(server):
    names = [spec.name for spec in options_of(SamplingParams)]
    names += ["prompt", "messages", "suffix", "echo", "tools", "tool_choice", "stream_options", "chat_template_kwargs"]
    values = [-1, 2, 2**64, 1e-300, "x", True, [[]], [{}], {"a": []}]
    cases = [((TEXT, CHAT)[i % 2], {name: value}) for name in names for i, value in enumerate(values)]
    bystander = {"seed": 9, "max_tokens": 64, "ignore_eos": True}
    expected = server.complete(**bystander).choices[0].text
    with ThreadPoolExecutor(4) as pool:
        statuses = [pool.submit(lambda case: post(server, *case).status_code, case) for case in cases]
        for _ in range(3):
            assert "".join(chunk.choices[0].text for chunk in server.complete(stream=True, **bystander)) == expected
    assert [case for case, status in zip(cases, statuses, strict=True) if status.result() not in (200, 400)] == []


def test_requests_text_stays_out_of_logs_and_metrics(caplog):
    caplog.set_level(logging.DEBUG, "unmask")
    with serving(log_requests=True) as server:
        for url, fields in (
            (TEXT, {"prompt": "secret"}),
            (TEXT, {"a secret": "secret", "note": "secret"}),
            ("/secret", {}),
            (f"{TEXT}?secret", {}),
        ):
            request_id = post(server, url, fields).headers["x-request-id"]
        server.http.get("/v1/models/secret")
        assert "secret" not in server.http.get("/metrics").text
    assert f"{request_id} {TEXT} 400" in caplog.text and "secret" not in caplog.text
