"""Calls in Qwen3-Coder's and Nemotron's form are read by their schemas, and forced in that form."""

import json
from typing import Literal

import openai
import pytest
from jsonschema import validate
from pydantic import BaseModel, Field

from tests.protocol.test_tools import read
from tests.server.support import HELLO, MODEL, QWEN_TEMPLATE, serving, with_tool_format
from tests.server.test_structured_output import both_ways, scripted, tool
from unmask.protocol.tools.formats import tool_format_of

TEMPLATE = QWEN_TEMPLATE.replace("{{ tools | tojson }}", "tools").replace(
    "{{ c.function.arguments | tojson }}",
    "\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n",
)


class Place(BaseModel, extra="forbid"):
    name: Literal["Oslo", "Bergen"]


class Trip(BaseModel):
    note: str
    zip: str
    days: int = Field(ge=1, le=9)
    rain: bool
    place: Place
    unit: Literal["C", "2"]
    hint: str | None
    code: str = Field("", pattern="^[a-c]{2}$")


TRIP = Trip.model_json_schema()
NOTE = ' say "é" \\\n</tool_call> </parameter> b\n'
WRITTEN = {"note": NOTE, "zip": "123", "days": "2", "rain": "true", "place": '{"name": "Oslo"}', "unit": "2"}
WRITTEN |= {"hint": "null"}
MEANT = {"note": NOTE, "zip": "123", "days": 2, "rain": True, "place": {"name": "Oslo"}, "unit": "2", "hint": None}
TOOLS = [tool("trip", TRIP), tool("now")]


def written(name, values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def read_twice(text):
    form = tool_format_of(TEMPLATE, {"trip": TRIP})
    assert read(form, text) == read(form, text, range(len(text)))
    return read(form, text)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *((key, WRITTEN[key], MEANT[key]) for key in MEANT),
        ("rain", "False", False),
        ("hint", "None", None),
        ("hint", "7", "7"),
        ("zip", "null", "null"),
        ("zip", "", ""),
        ("code", "12", "12"),
        ("days", "many", "many"),
        ("days", "NaN", "NaN"),
        ("unlisted", "[1]", [1]),
    ],
)
def test_a_value_has_the_type_that_its_schema_gives(key, text, value):
    assert read_twice("Hm.\n" + written("trip", {key: text})) == ("Hm.", [("trip", {key: value})])


def test_line_breaks_are_optional():
    text = "<tool_call><function=trip><parameter=days>2</parameter> <parameter=zip>3</parameter></function></tool_call>"
    assert read_twice(text) == ("", [("trip", {"days": 2, "zip": "3"})])


def test_a_parameter_that_is_never_closed_costs_only_its_own_call():
    broken = written("trip", {"zip": "1"}).replace("</parameter>\n", "")
    assert read_twice(broken + written("trip", {"days": "2"})) == (broken, [("trip", {"days": 2})])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = with_tool_format("qwen", tmp_path_factory.mktemp("xml") / "model")
    with serving(folder, engine={"max_model_len": 1024, "chat_template": TEMPLATE}) as server:
        yield server


def parsed(choices):
    ((content, calls, reason),) = choices
    return content, [(name, json.loads(arguments)) for name, arguments in calls], reason


@pytest.mark.parametrize("how", ["auto", "strict", "required"])
def test_written_calls_pass_unchanged_with_and_without_a_grammar(server, how):
    lead = "" if how == "required" else "Looking.\n"
    tools = [tool("trip", TRIP, strict=how == "strict"), tool("now"), tool("any", {"type": "object"})]
    text = lead + "\n".join([written("trip", WRITTEN), written("now", {}), written("any", {"a": "1", "b": "x"})])
    fields = scripted(server, text, tools=tools, tool_choice="required" if how == "required" else "auto")
    calls = [("trip", MEANT), ("now", {}), ("any", {"a": 1, "b": "x"})]
    assert parsed(both_ways(server, **fields | {"max_tokens": 600})) == (lead.strip(), calls, "tool_calls")


@pytest.mark.slow
def test_a_forced_call_is_valid_and_in_the_templates_form(server):
    schema = TRIP | {
        "properties": TRIP["properties"] | {name: {"enum": ["a", None]} for name in ("note", "zip", "hint")}
    }
    schema["required"] = [*TRIP["required"], "code"]
    fields = {"tools": [tool("trip", schema)], "tool_choice": "required", "parallel_tool_calls": False}
    fields |= {"temperature": 3, "seed": 0, "max_tokens": 900, "logprobs": True}
    for choice in server.chat(n=2, **fields).choices:
        validate(json.loads(choice.message.tool_calls[0].function.arguments), schema)
        text = "".join(entry.token for entry in choice.logprobs.content[:-1])  # less the stop token
        assert "<tool_call>\n<function=trip>\n<parameter=note>\n" in text and text.endswith("</function>\n</tool_call>")


def test_a_name_or_a_choice_may_hold_any_character(server):
    values = {"a\x7f": "\x7f\0é"}
    tools = [tool("f", {"properties": {"a\x7f": {"enum": ["\x7f\0é", "b"]}}})]
    fields = scripted(server, written("f", values), tools=tools, tool_choice="required")
    assert parsed(both_ways(server, **fields)) == ("", [("f", values)], "tool_calls")


def test_a_string_streams_and_a_cut_call_can_be_sent_back(server):
    fields = scripted(server, written("trip", {"note": "x" * 99}), tools=TOOLS, tool_choice="required")
    fields["max_tokens"] = 60
    ((_, ((_, arguments),), reason),) = both_ways(server, **fields)
    assert arguments.startswith('{"note": "xxx') and reason == "length"
    reply = server.chat(**fields).choices[0].message.model_dump()
    ids = server.http.post("/tokenize", json={"messages": [*HELLO, reply], "tools": TOOLS}).json()["tokens"]
    assert "<function=trip>\n<parameter=note>\nxxx" in server.service.llm.prompts.tokenizer.decode(ids)


def test_responses_returns_the_calls(server):
    extra = scripted(server, written("trip", WRITTEN), tools=TOOLS)["extra_args"]
    tools = [{"type": "function", "name": "trip", "parameters": TRIP}]
    response = server.client.responses.create(model=MODEL, input=HELLO, tools=tools, extra_body={"extra_args": extra})
    assert json.loads(response.output[-1].arguments) == MEANT


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf cannot be enforced"),
        ({"properties": {"a>": {}}}, "cannot write a parameter"),
        ({"properties": {"a": {"type": "string", "not": {}}}}, "not"),
        ({"properties": {"a": 3}}, "schema"),
        ({"properties": {"a": {"type": "text"}}}, "text"),
        ({"properties": {"a": {"allOf": [{"anyOf": [{"required": ["a"]}] * 9}] * 9}}}, "cause is the function f"),
    ],
)
def test_a_schema_that_the_form_cannot_hold_to_is_refused(server, parameters, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(tools=[tool("f", parameters)], tool_choice="required")
