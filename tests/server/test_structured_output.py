"""Answers of a given form, and tool calls under a grammar, through the official client."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from jsonschema import validate
from pydantic import BaseModel

from tests.server.mixins import PATIENCE, until
from tests.server.support import HELLO, MODEL, joined, serving, with_tool_format
from tests.support import SDAR, SMOLLM
from unmask.sampler.grammar import compiler


class Sky(BaseModel):
    city: Literal["Oslo", "Tromsø", '}"</tool_call><tool_call|><pad>\\']
    rain: bool


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


SKY = Sky.model_json_schema()
CLOSED = SKY | {"additionalProperties": False}
TOOLS = [tool("sky", SKY), tool("sky_now")]
SCHEMAS = {"sky": CLOSED, "sky_now": {"const": {}}}
DRAWN = {"temperature": 3, "n": 3, "seed": 0, "max_tokens": 400}


@pytest.fixture(scope="module", params=["qwen", "gemma", "no tools"])
def formatted(request, tmp_path_factory):
    native = request.param != "no tools"
    folder = with_tool_format(request.param, tmp_path_factory.mktemp("format") / "model") if native else SDAR
    with serving(folder, engine={"max_model_len": 2048}) as server:
        server.format = request.param
        yield server


def both_ways(server, **fields):
    """The choices of a plain reply, which a stream must add up to."""

    def summary(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    plain = list(map(summary, server.chat(**fields).choices))
    with server.client.chat.completions.stream(model=MODEL, messages=HELLO, extra_body=fields) as stream:
        stream.until_done()
        assert list(map(summary, stream.current_completion_snapshot.choices)) == plain
    return plain


def scripted(server, text, **fields):
    """The fields with which the model writes this text, as far as its grammar lets it."""
    shown = ("tools", "tool_choice", "chat_template_kwargs")
    asked = {"messages": HELLO} | {name: fields[name] for name in shown if name in fields}
    start = server.http.post("/tokenize", json=asked).json()["count"]
    script = server.service.llm.prompts.encode(text + "<turn|>", False)
    return fields | {"extra_args": {"script": script, "start": start}, "max_tokens": 300, "seed": 0}


def written(server, name, arguments):
    if server.format == "gemma":
        return f"<|tool_call>call:{name}{arguments}<tool_call|>"
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_parse_and_streamed_parse_return_objects_from_random_weights(server):
    asked = {"model": MODEL, "messages": HELLO, "response_format": Sky, "seed": 1, "max_tokens": 200}
    asked["extra_body"] = {"logit_bias": {server.service.llm.prompts.encode(c, False)[0]: -100 for c in " \t\n\r"}}
    parsed = server.client.chat.completions.parse(**asked).choices[0].message.parsed
    with server.client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Sky)


def test_completions_take_both_spellings_and_stream_the_same_text(server):
    fields = {"structured_outputs": {"regex": "[ab]{3}-[0-9]{2}"}, "response_format": {"type": "text"}, "seed": 0}
    (text,) = joined(server.complete(stream=True, **fields), lambda choice: choice.text)
    assert re.fullmatch("[ab]{3}-[0-9]{2}", text) and server.complete(**fields).choices[0].text == text
    assert json.loads(server.complete(response_format=schema_format({"const": [1]})).choices[0].text) == [1]
    bias = {server.service.llm.prompts.encode(c, False)[0]: 100 for c in "{}"}
    assert server.complete(response_format={"type": "json_object"}, logit_bias=bias).choices[0].text == "{}"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sky"}}])
def test_a_forced_call_is_valid_in_every_format(formatted, choice):
    answers = both_ways(formatted, tools=TOOLS, tool_choice=choice, parallel_tool_calls=choice != "required", **DRAWN)
    for content, ((name, arguments),), reason in answers:
        validate(json.loads(arguments), SCHEMAS[name])
        assert (content, reason) == ("", "tool_calls") and (choice == "required" or name == "sky")


def test_a_call_that_is_cut_short_has_the_start_of_its_arguments(formatted):
    fields = {"tools": [tool("say", {"properties": {"a": {"const": "x" * 300}}, "required": ["a"]})], "max_tokens": 200}
    ((content, ((name, arguments),), reason),) = both_ways(formatted, tool_choice="required", seed=0, **fields)
    assert (content, name, reason) == ("", "say", "length") and re.fullmatch(r'\{\s*"a"\s*:\s*"x+', arguments)


@pytest.mark.parametrize("formatted", ["qwen", "gemma"], indirect=True)
class TestChoosingFreely:
    STRICT = (tool("sky", SKY, strict=True), tool("loose", {"properties": {"a": {"not": {}}}}))

    def test_text_and_calls_that_are_valid_pass_unchanged_whatever_their_strings_hold(self, formatted):
        calls = [
            ("sky", json.dumps({"city": SKY["properties"]["city"]["enum"][2], "rain": True})),
            ("loose", '{"b": 1}'),
        ]
        text = "Let me <see>.\n" + ("" if formatted.format == "gemma" else "\n").join(
            written(formatted, *c) for c in calls
        )
        fields = scripted(formatted, text, tools=self.STRICT)
        spelled = formatted.service.llm.prompts.encode  # inside the string, the markers are plain characters
        before, after = text.split(inner := "</tool_call><tool_call|><pad>")
        fields["extra_args"]["script"] = [
            token for piece in (before, *inner, after + "<turn|>") for token in spelled(piece, False)
        ]
        assert both_ways(formatted, **fields) == [("Let me <see>.", calls, "tool_calls")]
        assert both_ways(formatted, parallel_tool_calls=False, **fields)[0][1] == calls[:1]

    def test_the_model_may_answer_without_a_call(self, formatted):
        for text in ("No need < 3. ", ""):
            assert both_ways(formatted, **scripted(formatted, text, tools=self.STRICT)) == [(text, [], "stop")]

    def test_a_strict_call_that_would_be_invalid_is_mended(self, formatted):
        text = written(formatted, "sky", '{"city": "Paris", "rain": 3}')
        ((_, ((name, arguments),), reason),) = both_ways(formatted, **scripted(formatted, text, tools=self.STRICT))
        assert (name, reason) == ("sky", "tool_calls") and Sky.model_validate_json(arguments)

    def test_a_thought_is_free_and_the_forced_call_follows_it(self, formatted):
        thought = "<think>\nhm {\n</think>\n\n" if formatted.format == "qwen" else "<|channel>thought\nhm {<channel|>"
        fields = {"tools": TOOLS[1:], "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": True}}
        message = (
            formatted.chat(**scripted(formatted, thought + "No.", parallel_tool_calls=False, **fields))
            .choices[0]
            .message
        )
        assert (message.reasoning, message.content, message.tool_calls[0].function.name) == ("hm {", None, "sky_now")

    def test_with_a_response_format_the_answer_is_either_that_or_calls(self, formatted):
        fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
        answer, call = '{"a": "<tool_call>"}', written(formatted, "sky_now", "{}")
        assert both_ways(formatted, **scripted(formatted, answer, **fields)) == [(answer, [], "stop")]
        assert both_ways(formatted, **scripted(formatted, call, **fields)) == [("", [("sky_now", "{}")], "tool_calls")]
        with pytest.raises(openai.BadRequestError, match="cannot be combined with a regex"):
            formatted.chat(tools=TOOLS, structured_outputs={"regex": "a"})


def test_a_template_that_ignores_tools_is_given_them_and_past_calls_as_text():
    call = {"id": "1", "function": {"name": "sky", "arguments": '{"city": "Oslo"}'}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("snow", "wind")]
    asked = {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *results], "tool_choice": "required"}
    with serving(engine={"max_model_len": 1024}) as server:
        ids = server.http.post("/tokenize", json=asked | {"tools": TOOLS}).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert json.dumps(SKY, ensure_ascii=False) in prompt and '"arguments": {"city": "Oslo"}' in prompt
    assert re.findall(r"<\|im_start\|>(\w+)", prompt) == ["user", "assistant", "user", "assistant"]
    assert prompt.index("hello there") < prompt.index("snow") < prompt.index("wind")


@pytest.mark.parametrize(
    ("property_", "keyword"),
    [({"not": {}}, "not"), ({"$ref": "other.json"}, "$ref"), ({"enum": []}, "enum"), ({"const": "x" * 2**18}, "large")],
)
def test_a_bad_schema_is_a_400_that_names_its_field_and_the_keyword(server, property_, keyword):
    schema = {"type": "object", "properties": {"a": property_}, "required": ["a"]}
    place = "tools" if keyword == "large" else "tools[1].function.parameters"
    for param, fields in (
        ("response_format", {"response_format": schema_format(schema)}),
        ("structured_outputs", {"structured_outputs": {"json": schema}}),
        (place, {"tools": [tool("fine"), tool("bad", schema)], "tool_choice": "required"}),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat(stream=True, **fields)
        message = refusal.value.body["message"]
        assert refusal.value.param == param and message.startswith(param) and keyword in message


def test_other_requests_are_answered_while_many_grammars_compile(server, monkeypatch):
    release, compile_, entered = threading.Event(), compiler.try_grammar, []

    def slow(*arguments):
        entered.append(threading.current_thread().name)
        release.wait(PATIENCE)
        return compile_(*arguments)

    monkeypatch.setattr(compiler, "try_grammar", slow)
    with ThreadPoolExecutor(40) as clients:  # more than asyncio's own pool ever has
        try:
            held = [clients.submit(server.chat, structured_outputs={"choice": [f"n{n}"]}) for n in range(40)]
            until(lambda: entered and len(server.service._jobs) == 40)
            assert server.chat(max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
            assert not any(reply.done() for reply in held)
        finally:
            release.set()
    assert [reply.result().choices[0].message.content for reply in held] == [f"n{n}" for n in range(40)]


def test_smollm_fills_in_an_object_as_an_answer_and_as_a_forced_call(hub_model):
    class Person(BaseModel):
        name: str
        age: int

    asked = {"model": MODEL, "messages": [{"role": "user", "content": "Extract the person: Ada is 36 years old."}]}
    with serving(hub_model(SMOLLM), engine={"num_pages": 64}) as server:
        completions = server.client.chat.completions
        with completions.stream(**asked, response_format=Person) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == Person(name="Ada", age=36)
        reply = completions.parse(**asked, tools=[openai.pydantic_function_tool(Person)], tool_choice="required")
    assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == Person(name="Ada", age=36)
