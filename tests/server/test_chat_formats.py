"""Thoughts, tool calls and images, through the official client."""

import json

import openai
import pytest

from tests.diffusion_gemma import tiny
from tests.server.support import HELLO, MODEL, joined, serving, with_tool_format
from tests.support import tiny_llm
from unmask import SamplingParams

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("sky", "now")]
TURNS = {
    "qwen": '<think>\nhm, é\n</think>\n\nLooking.\n<tool_call>\n{"name": "sky", "arguments": {"city": "Tromsø", '
    '"days": 2}}\n</tool_call>\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><turn|>',
    "gemma": "<|channel>thought\nhm<pad>, é<channel|>Look<pad>ing."
    '<|tool_call>call:sky{city:<|"|>Tromsø<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|><turn|>',
}
CALLS = [("sky", {"city": "Tromsø", "days": 2}), ("now", {})]


@pytest.fixture(scope="module", params=TURNS)
def scripted(request, tmp_path_factory):
    """A server with one of the two formats, and the fields that make its model write a text."""
    folder = with_tool_format(request.param, tmp_path_factory.mktemp("format") / "model")
    with serving(folder, engine={"max_model_len": 1024}) as server:

        def writing(text=TURNS[request.param], **fields):
            fields |= {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True}}
            asked = {name: fields[name] for name in ("messages", "tools", "chat_template_kwargs")}
            start = server.http.post("/tokenize", json=asked).json()["count"]
            script = server.service.llm.prompts.encode(text, False)
            return fields | {"extra_args": {"script": script, "start": start}}

        server.format = request.param
        yield server, writing


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("block_size", [1, 5, 256])
def test_a_thought_content_and_two_calls_come_apart_at_any_block_size(scripted, block_size):
    server, writing = scripted
    fields = writing(block_size=block_size, steps=1, commit="static")
    choice = server.chat(**fields).choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("hm, é", "Looking.")
    assert (calls_of(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    with server.client.chat.completions.stream(model=MODEL, messages=HELLO, extra_body=fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.message.reasoning_content, streamed.message.content) == ("hm, é", "Looking.")
    assert (calls_of(streamed.message), streamed.finish_reason) == (CALLS, "tool_calls")


def test_one_block_may_hold_a_thought_two_calls_and_a_stop_string(scripted):
    server, writing = scripted
    text = TURNS[server.format].replace("<turn|>", "HALT and more<turn|>")
    choice = server.chat(**writing(text, block_size=256, steps=1, commit="static", stop="HALT")).choices[0]
    assert (choice.message.content, calls_of(choice.message)) == ("Looking.", CALLS)


def test_parallel_calls_can_be_turned_off(scripted):
    server, writing = scripted
    assert calls_of(server.chat(**writing(parallel_tool_calls=False)).choices[0].message) == CALLS[:1]


def test_a_reply_with_calls_can_be_sent_back_with_their_results(scripted):
    server, writing = scripted
    reply = server.chat(**writing()).choices[0].message
    messages = [*HELLO, reply.model_dump(), {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "snow"}]
    ids = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert '{"city": "Tromsø", "days": 2}' in prompt and "snow" in prompt
    assert server.service.llm.prompts.chat(messages, tools=TOOLS).token_ids == ids  # as LLM.chat and batch rows do
    assert server.chat(messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(ids)


def test_tools_that_may_not_be_called_are_not_shown(scripted):
    server, _ = scripted
    cases = ({}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS})
    without, unused, shown = (server.chat(max_tokens=1, **fields).usage.prompt_tokens for fields in cases)
    assert without == unused < shown


@pytest.mark.parametrize("scripted", ["qwen"], indirect=True)
def test_template_variables_reach_the_template_but_not_its_own_arguments(scripted):
    server, _ = scripted
    cases = ({}, {"persona": "abc"})
    short, long = (server.chat(max_tokens=1, chat_template_kwargs=case).usage.prompt_tokens for case in cases)
    assert long == short + 3
    for name, value in (("tools", "x"), ("messages", "x"), ("add_generation_prompt", False), ("persona", ["x"])):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat(chat_template_kwargs={name: value})
        assert refusal.value.param == f"chat_template_kwargs.{name}"


@pytest.mark.slow
def test_images_come_as_data_urls_and_in_no_other_way(tmp_path):
    folder = tiny.build(tmp_path / "gemma")
    tiny.picture().save(file := tmp_path / "picture.png")

    def asking(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}]

    def image(url):
        return {"type": "image_url", "image_url": {"url": url}}

    first, second = (image(tiny.data_url(tiny.picture(seed))) for seed in range(2))
    outputs = tiny_llm(folder).chat([asking(first), asking(second)], SamplingParams(seed=1))
    texts = [output.outputs[0].text for output in outputs]
    assert texts[0] != texts[1]
    with serving(folder) as server:
        assert server.chat(asking(first), seed=1).choices[0].message.content == texts[0]
        assert joined(server.chat(asking(second), stream=True, seed=1), lambda c: c.delta.content) == texts[1:]
        for detail in ("low", "high", "original"):
            part = first | {"image_url": first["image_url"] | {"detail": detail}}
            assert server.chat(asking(part), seed=1).choices[0].message.content == texts[0]
        parts = [{"type": "text", "text": "First."}, {"type": "text", "text": "Second."}, first]
        ids = server.http.post("/tokenize", json={"messages": asking(*parts)}).json()["tokens"]
        assert "First.\nSecond." in server.service.llm.prompts.tokenizer.decode(ids)
        for parts, cause in (
            ([{"type": "image", "image": str(file)}], "must be one of text, refusal, image_url"),
            ([image(str(file))], "must be a data URL"),
            ([image(file.as_uri())], "must be a data URL"),
            ([image(f"{server.url}/picture.png")], "must be a data URL"),
            ([image(tiny.data_url(b"not a picture"))], "damaged"),
            ([first] * 100, "100 images"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause) as refusal:
                server.chat(asking(*parts))
            assert refusal.value.param.startswith("messages")
        assert not server.metric("unmask:http_requests_total", route="other")
