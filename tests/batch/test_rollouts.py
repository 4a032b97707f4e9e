"""Trajectories and stop tokens in a job's output."""

import json
from dataclasses import asdict

import pytest

from tests.batch.support import batch, by_row, stored, write_jsonl
from tests.support import tiny_llm
from unmask import SamplingParams

CHAT = [{"role": "user", "content": "reverse planet"}]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_row_has_its_trajectories_and_keeps_a_column_of_that_name(tmp_path, name):
    input = write_jsonl(tmp_path / "in.jsonl", [{"messages": CHAT, "trajectory": "mine", "seed": 1}])
    assert batch(input, tmp_path / name, "--return-trajectory", "--n", 2, "--temperature", 2) == 0
    (output,) = tiny_llm("demo").chat(CHAT, SamplingParams(return_trajectory=True, n=2, temperature=2, seed=1))
    (row,) = stored(tmp_path / name)
    assert (row["prompt_token_ids"], row["input_trajectory"]) == (output.prompt_token_ids, "mine")
    expected = [(answer.token_ids, asdict(answer.trajectory)) for answer in output.outputs]
    assert [(each["token_ids"], each["trajectory"]) for each in (row, *row["choices"])] == [expected[0], *expected]


@pytest.mark.parametrize("openai", [False, True])
@pytest.mark.parametrize(("version", "counted"), [(2, 0), (3, 1)])
def test_a_resumed_job_counts_the_stop_token_only_if_it_began_so(tmp_path, openai, version, counted):
    body = {"messages": CHAT, "logprobs": True}
    own = {"url": "/v1/chat/completions", "body": body} if openai else {"messages": CHAT, "logprobs": 0}
    input = write_jsonl(tmp_path / "in.jsonl", [own | {"custom_id" if openai else "id": id} for id in "ab"])
    output, record = tmp_path / "out.jsonl", tmp_path / "out.jsonl.job"
    assert batch(input, output, "--limit", 1) == 0
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": version}))
    assert batch(input, output) == 0
    line = by_row(output)[1]
    reply = line["response"]["body"] if openai else line
    listed = reply["choices"][0]["logprobs"]["content"] if openai else line["token_ids"]
    assert reply["usage"]["completion_tokens"] == len(listed) == len("tenalp") + counted
