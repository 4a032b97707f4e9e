"""`/v1/responses` gives the chat route's answers, in the shapes and the order that OpenAI's client defines."""

import json
import re
from itertools import groupby
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.support import HELLO, MODEL, serving, terse
from unmask.protocol.responses.output import ResponseEvents

URL = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", "name": name, "parameters": {"type": "object"}} for name in ("sky", "now")]
CHAT_TOOLS = [{"type": "function", "function": {"name": t["name"], "parameters": t["parameters"]}} for t in TOOLS]
TURN = (
    '<think>hm, é</think>Looking.\n<tool_call>{"name": "sky", "arguments": {"city": "Tromsø"}}</tool_call> Also:'
    '<tool_call>{"name": "now", "arguments": {}}</tool_call><turn|>'
)
TEXT = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
CALL = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"


class Sky(BaseModel):
    city: Literal["Oslo", "Tromsø"]
    rain: bool


def writing(server, text):
    start = server.http.post("/tokenize", json={"messages": HELLO, "tools": CHAT_TOOLS}).json()["count"]
    script = server.service.llm.prompts.encode(text, False)
    return {"input": HELLO, "tools": TOOLS, "extra_args": {"script": script, "start": start}}


def events_of(server, body):
    """Checked against the client's own types, which it does not enforce."""
    raw = server.http.post(URL, json=body | {"stream": True}).text
    found = re.findall(r"event: (.+)\ndata: (.+)\n\n", raw)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in found) == raw
    events = [EVENT.validate_json(data) for _, data in found]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(name for name, _ in found))
    return events


def both_ways(server, **body):
    """The plain response and the order of the stream's events, once the stream has been seen to add up to it."""
    plain, events = Response.model_validate_json(server.http.post(URL, json=body).text), events_of(server, body)
    final = events[-1].response
    unnamed = {"output": {"__all__": {"id", "call_id"}}, "id": True, "created_at": True, "completed_at": True}
    unnamed["usage"] = {"input_tokens_details"}
    assert final.model_dump(exclude=unnamed) == plain.model_dump(exclude=unnamed)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert {event.output_index for event in deltas} <= {index}
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in deltas) == whole
    return plain, " ".join(kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events))


def test_a_response_is_the_chat_routes_answer(server):
    fields = {"seed": 3, "temperature": 1.2, "commit": "apd", "ignore_eos": True, "top_logprobs": 2}
    chat = server.chat([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=20, logprobs=True, **fields)
    response, order = both_ways(server, instructions="Be brief.", input="hello there", max_output_tokens=20, **fields)
    assert response.output_text == chat.choices[0].message.content
    assert order == f"created in_progress {TEXT.format('output_text')} incomplete"
    assert (response.incomplete_details.reason, response.output[0].status) == ("max_output_tokens", "incomplete")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    scored = response.output[0].content[0].logprobs
    assert [entry.model_dump() for entry in scored] == chat.choices[0].logprobs.model_dump()["content"]
    assert (response.instructions, response.temperature, response.max_output_tokens) == ("Be brief.", 1.2, 20)


@pytest.mark.parametrize("block_size", [3, 256])
def test_a_thought_a_message_and_calls_are_items_in_that_order(qwen, block_size):
    response, order = both_ways(qwen, **writing(qwen, TURN), block_size=block_size, steps=1, commit="static")
    thought, message, *calls = response.output
    assert (thought.content[0].text, message.content[0].text) == ("hm, é", "Looking.\n Also:")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("sky", {"city": "Tromsø"}), ("now", {})]
    texts = f"{TEXT.format('reasoning_text')} {TEXT.format('output_text')}"
    assert order == f"created in_progress {texts} {CALL} {CALL} completed"
    assert response.usage.output_tokens_details.reasoning_tokens == 2 + len("hm, é".encode())


def test_an_empty_answer_still_has_a_message(qwen):
    response, _ = both_ways(qwen, **writing(qwen, "<turn|>"))
    assert (response.status, [item.type for item in response.output]) == ("completed", ["message"])


def test_output_items_sent_back_make_the_prompt_that_chat_messages_do(qwen):
    body = writing(qwen, TURN)
    output = qwen.client.responses.create(model=MODEL, extra_body=body).output
    result = [{"type": "input_text", "text": "snow"}]
    items = [*HELLO, *output, {"type": "function_call_output", "call_id": output[2].call_id, "output": result}]
    messages = [*HELLO, qwen.chat(**body | {"input": None, "tools": CHAT_TOOLS}).choices[0].message.model_dump()]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "snow"})
    chat = qwen.chat(messages, tools=CHAT_TOOLS, seed=1, max_tokens=12)
    again = qwen.client.responses.create(
        model=MODEL, input=items, tools=TOOLS, max_output_tokens=12, extra_body={"seed": 1}
    )
    assert (again.output_text, again.usage.input_tokens) == (chat.choices[0].message.content, chat.usage.prompt_tokens)


def test_the_clients_helpers_parse_structured_output_and_a_forced_call(qwen):
    asked = {"model": MODEL, "input": "weather?", "extra_body": terse(qwen), "store": True}
    parsed = qwen.client.responses.parse(text_format=Sky, **asked).output_parsed
    with qwen.client.responses.stream(text_format=Sky, **asked) as stream:
        assert isinstance(parsed, Sky) and stream.get_final_response().output_parsed == parsed
    forced = {"tools": [openai.pydantic_function_tool(Sky)], "tool_choice": {"type": "function", "name": "Sky"}}
    with qwen.client.responses.stream(**forced, **asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert len(deltas) > 1 and Sky.model_validate_json("".join(deltas)) == call.parsed_arguments


def test_effort_switches_a_hybrid_models_thinking():
    with serving("demo-reasoning") as server:
        message = server.chat([{"role": "user", "content": "7+5-3*2"}]).choices[0].message
        response, _ = both_ways(server, input="7+5-3*2", reasoning={"effort": "high", "summary": "auto"})
        assert [item.content[0].text for item in response.output] == [message.reasoning, message.content]
        response, _ = both_ways(server, input="7+5-3*2", reasoning={"effort": "none"})
        assert [item.type for item in response.output] == ["message"]


def test_a_stream_that_fails_has_an_error_and_ends_with_the_failed_response(server, caplog):
    body = {"input": "hi", "extra_args": {"fail": True}}
    created, *_, error, failed = events_of(server, body)
    assert (error.type, error.code) == ("error", "generation_failed")
    assert (failed.type, failed.response.id, failed.response.status) == (
        "response.failed",
        created.response.id,
        "failed",
    )
    assert "told to fail" in failed.response.error.message
    assert "Generation failed for request" in caplog.text
    with pytest.raises(openai.APIError, match="generation failed"):
        list(server.client.responses.create(model=MODEL, stream=True, extra_body=body))


def test_so_does_a_stream_that_meets_a_bug_after_its_first_text(server, monkeypatch):
    monkeypatch.setattr(ResponseEvents, "closing", None)
    kinds = [event.type for event in events_of(server, {"input": "hi", "max_output_tokens": 8, "seed": 1})]
    assert kinds[-3:] == ["response.output_text.delta", "error", "response.failed"]


def test_metadata_at_openais_limits_comes_back(server):
    metadata = {f"{number:064}": "x" * 512 for number in range(16)}
    reply = server.client.responses.create(model=MODEL, input="hi", max_output_tokens=1, metadata=metadata)
    assert reply.metadata == metadata


def part(**fields):
    return {"input": [{"role": "user", "content": [fields]}]}


REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"background": True}, "background"),
    ({"truncation": "auto"}, "truncation"),
    *(({"input": given}, "input") for given in (None, 3, [], "a" * 300)),
    ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
    ({"input": [{"type": "function_call", "name": "f", "arguments": "no JSON"}]}, "input[0].arguments"),
    (part(type="input_file", file_id="f"), "input[0].content[0].type"),
    (part(type="input_image", image_url="picture.png"), "input[0].content[0].image_url"),
    ({"messages": HELLO}, "messages"),
    ({"n": 2}, "n"),
    *(({"max_output_tokens": limit}, "max_output_tokens") for limit in (0, 256)),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tools": [{"type": "function"}]}, "tools[0].name"),
    ({"tools": [{"name": "f", "parameters": {"type": "array"}}], "tool_choice": "required"}, "tools[0].parameters"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
    ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ({"reasoning": {"efort": "low"}}, "reasoning.efort"),
    ({"stream": True, "stream_options": {"include_drafts": True}}, "stream_options.include_drafts"),
    ({"tools": [None] * 513}, "tools"),  # counted before any is read
    ({"input": [{"role": "user", "content": [None] * 4097}]}, "input[0].content"),
    *(({"metadata": bad}, "metadata") for bad in (dict.fromkeys(map(str, range(17)), ""), {"k" * 65: ""}, "a")),
    *(({"metadata": {"key": bad}}, "metadata") for bad in ("x" * 513, ["x"])),
    ({"tools": [{"name": "f", "description": "x" * 2**22}], "tool_choice": "none"}, "tools"),
    ({"reasoning": {"summary": "x" * 2**22}}, "reasoning"),
    ({"instruction": "Be brief."}, "instruction"),
]


@pytest.mark.parametrize(("fields", "param"), REFUSED, ids=[param for _, param in REFUSED])
def test_a_bad_field_is_refused_by_the_name_that_it_was_sent_under(server, fields, param):
    response = server.http.post(URL, json={"input": "hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_no_value_of_any_field_causes_a_5xx(server):
    names = ["input", "instructions", "text", "reasoning", "tools", "tool_choice", "include", "top_logprobs"]
    values = [-1, "x", True, [[]], [{}], [{"type": []}], {"type": {}}, {"format": {"type": []}}, {"function": 1}]
    bodies = [{"input": "hi", "max_output_tokens": 1, name: value} for name in names for value in values]
    assert [body for body in bodies if server.http.post(URL, json=body).status_code not in (200, 400)] == []
