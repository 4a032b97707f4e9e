"""A gateway and an agent framework need no special case."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.clients import Sky
from tests.server.mixins import PATIENCE
from tests.server.support import MODEL, terse

pytestmark = pytest.mark.slow


def through(client, server, **extra_body):
    command = [sys.executable, "-m", "tests.server.clients", client, f"{server.url}/v1", MODEL, json.dumps(extra_body)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_litellm_gets_the_direct_answers(qwen):
    got, direct = through("litellm", qwen), qwen.chat(seed=1, threshold=0.5, max_tokens=16)
    assert direct.choices[0].message.content and got["texts"] == [direct.choices[0].message.content] * 4
    assert (got["tokens"], got["refusal"]) == (direct.usage.total_tokens, "ContextWindowExceededError")
    assert Sky.model_validate_json(got["arguments"])


def test_an_agent_calls_its_tool_and_returns_an_object_over_both_apis(qwen):
    before = qwen.metric("unmask:http_requests_total", route="/v1/responses", status="200")
    got = through("agents", qwen, **terse(qwen))
    assert got["items"] == [["tool_call_item", "tool_call_output_item", "message_output_item"]] * 4
    assert len(got["cities"]) == 4 and got["outputs"][::2] == got["outputs"][1::2]
    assert qwen.metric("unmask:http_requests_total", route="/v1/responses", status="200") - before == 4
