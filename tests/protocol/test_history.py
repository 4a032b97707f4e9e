"""A call ends an open thought, and whatever the server returns, it accepts as history."""

import json

import pytest

from tests.diffusion_gemma import tiny
from tests.server.mixins import Puppet
from tests.server.support import HELLO, MODEL, serving, with_tool_format
from tests.server.test_structured_output import both_ways, scripted, tool, written
from tests.support import tiny_llm
from unmask import SamplingParams
from unmask.engine.inputs.messages import call_arguments

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
THOUGHTS = {"qwen": ("<think>\nhm <\n", "</think>"), "gemma": ("<|channel>thought\nhm <\n", "<channel|>")}
# As DiffusionGemma's does, it writes a message's text after the results of its calls, and then closes the turn.
TEXT_LAST = (
    "{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or loop.previtem.role != m.role %}<|turn>{{ m.role }}\n{% endif %}{{ m.reasoning }}"
    "{% for c in m.tool_calls %}<|tool_call>{{ c.function.name }}<tool_call|>"
    "<|tool_response>{{ messages[-1].content }}<tool_response|>{% endfor %}{{ m.content }}"
    "{% if m.content and (loop.last or loop.nextitem.role != m.role) %}<turn|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{% elif enable_thinking %}<|channel>thought\n{% endif %}"
)


@pytest.fixture(scope="module", params=THOUGHTS)
def server(request, tmp_path_factory):
    folder = with_tool_format(request.param, tmp_path_factory.mktemp("format") / "model")
    with serving(folder, engine={"max_model_len": 1024}) as server:
        server.format = request.param
        yield server


@pytest.mark.parametrize("closed_late", [False, True])
@pytest.mark.parametrize("how", ["auto", "strict", "required"])
def test_a_call_ends_an_open_thought(server, how, closed_late):
    thought, closer = THOUGHTS[server.format]
    text = thought + written(server, "now", "{}") + closer * (closed_late and how == "auto")
    choice = "required" if how == "required" else "auto"
    fields = scripted(server, text, tools=[tool("now", strict=how == "strict")], tool_choice=choice, **THINKING)
    assert both_ways(server, **fields) == [("", [("now", "{}")], "tool_calls")]
    assert server.chat(**fields).choices[0].message.reasoning == "hm <"


def test_without_tools_a_thought_may_speak_of_calls(server):
    thought, closer = THOUGHTS[server.format]
    fields = scripted(server, f"{thought}{written(server, 'now', '{}')}{closer}Yes", **THINKING)
    message = server.chat(**fields).choices[0].message
    assert "now" in message.reasoning and message.content == "Yes"


def test_an_argument_keeps_text_that_spells_a_special_token(server):
    head, tail = written(server, "say", '{"a": "?"}').split("?")
    fields = scripted(server, "", tools=[tool("say")])
    encode = server.service.llm.prompts.encode
    fields["extra_args"]["script"] = [
        token for piece in (head, *"<pad>", tail, "<turn|>") for token in encode(piece, False)
    ]
    assert both_ways(server, **fields) == [("", [("say", '{"a": "<pad>"}')], "tool_calls")]


def test_offline_the_text_has_the_call_with_its_special_tags(tmp_path):
    llm = tiny_llm(with_tool_format("gemma", tmp_path / "model"), sampler_mixins=[Puppet])
    prompt = llm.prompts.chat(HELLO, tools=[tool("now")], enable_thinking=True)
    call = '<|tool_call>call:now{zip:<|"|>12<|"|>}<tool_call|>'
    script = llm.prompts.encode(f"<|channel>thought\nhm{call}<pad><turn|>", False)
    params = SamplingParams(max_tokens=64, extra_args={"script": script, "start": len(prompt.token_ids)})
    answer = llm.chat(HELLO, params, tools=[tool("now")], **THINKING)[0].outputs[0]
    assert (answer.reasoning, answer.text) == ("hm", call)


def test_a_cut_call_can_be_sent_back_on_both_routes(server):
    parameters = {"properties": {"a": {"const": "x" * 300}}, "required": ["a"]}
    fields = {"tools": [tool("say", parameters)], "tool_choice": "required", "seed": 0}
    cut = server.chat(max_tokens=200, **fields).choices[0]
    assert cut.finish_reason == "length" and cut.message.tool_calls[0].function.arguments.endswith("xx")
    result = {"role": "tool", "tool_call_id": cut.message.tool_calls[0].id, "content": "cut"}
    assert server.chat([*HELLO, cut.message.model_dump(), result], max_tokens=1, **fields).choices

    asked = {"model": MODEL, "tools": [{"type": "function", "name": "say", "parameters": parameters}]}
    asked |= {"tool_choice": "required", "extra_body": {"seed": 0}}
    items = server.client.responses.create(input=HELLO, max_output_tokens=200, **asked).output
    assert items[-1].arguments.endswith("xx")
    result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": "cut"}
    assert server.client.responses.create(input=[*HELLO, *items, result], max_output_tokens=16, **asked).usage


def test_every_start_of_a_calls_arguments_is_an_object():
    whole = r'{ "a" : "é\"\\ud800 \ud83d\ude00 \ud83d", "b": [-1.5e+3, 1e999, true, null, {"c": false}], "d": "xyz"}'
    starts = [call_arguments(whole[:length]) for length in range(len(whole) + 1)]
    assert all(isinstance(start, dict) for start in starts)
    expected = json.loads(whole) | {"a": 'é"\\ud800 😀 \N{REPLACEMENT CHARACTER}'}
    assert (starts[-1], starts[-4]) == (expected, expected | {"d": "xy"})


def test_a_call_as_a_batch_job_writes_it_can_be_sent_back(server):
    chat, call = server.service.llm.prompts.chat, {"name": "sky", "arguments": '{"city": "Os'}
    flat, nested = (chat([{"role": "assistant", "tool_calls": [each]}]).text for each in (call, {"function": call}))
    assert flat == nested and '{"city": "Os"}' in flat


@pytest.mark.parametrize("thinking", [False, True])
def test_the_models_turn_is_open_after_text_a_call_and_its_result(tmp_path, thinking):
    llm = tiny_llm(tiny.build(tmp_path / "gemma"), chat_template=TEXT_LAST)
    calls = [{"id": "1", "function": {"name": "sky", "arguments": "{}"}}]
    said = {"role": "assistant", "reasoning": "Hm. ", "content": "Looking.", "tool_calls": calls}
    messages = [*HELLO, said, {"role": "tool", "content": "snow"}]
    (output,) = llm.chat(messages, SamplingParams(max_tokens=1, thinking=thinking))
    turn = "<|turn>assistant\nHm. Looking.<|tool_call>sky<tool_call|><|tool_response>snow<tool_response|>"
    assert output.prompt == "<|turn>user\nhello there<turn|>\n" + turn + "<|channel>thought\n" * thinking
