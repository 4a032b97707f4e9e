"""OpenAI Batch lines for `/v1/responses`."""

import json

from openai.types.responses import Response

from tests.batch.support import batch, by_row, write_jsonl
from tests.support import SDAR


def test_a_responses_line_gets_a_chat_lines_answer_and_the_jobs_tools(tmp_path):
    rain = {"type": "object", "properties": {"rain": {"type": "boolean"}}, "required": ["rain"]}
    tools = [{"type": "function", "function": {"name": "sky", "parameters": rain}}]
    chat, own = {"messages": [{"role": "user", "content": "hi"}], "seed": 1}, {"input": "hi", "seed": 1}
    bodies = [own, chat, own | {"tool_choice": "none"}, chat | {"tool_choice": "none"}]
    urls = ["/v1/responses", "/v1/chat/completions"]
    lines = [{"custom_id": i, "url": urls[i % 2], "body": body} for i, body in enumerate(bodies)]
    flags = ("--model", SDAR, "--max-tokens", 60, "--tools", json.dumps(tools), "--tool-choice", "sky")
    assert batch(write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", *flags) == 0
    replies = [line["response"]["body"] for line in by_row(tmp_path / "out.jsonl")]
    called, spoke = map(Response.model_validate, replies[::2])
    chat_called, chat_spoke = (reply["choices"][0]["message"] for reply in replies[1::2])
    assert [item.arguments for item in called.output] == [chat_called["tool_calls"][0]["function"]["arguments"]]
    assert spoke.output_text == chat_spoke["content"] != ""
