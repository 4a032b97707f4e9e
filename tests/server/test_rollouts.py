"""Token ids, trajectories and likelihoods over HTTP are those that Python gives."""

import json
from dataclasses import asdict

import pytest

from tests.server.support import HELLO
from unmask import SamplingParams

SETTINGS = {"temperature": 1.0, "seed": 1, "n": 2, "max_tokens": 30, "stop_token_ids": list(range(250, 300))}
ASKED = SETTINGS | {"return_token_ids": True, "return_trajectory": True}


@pytest.fixture(params=["completions", "chat/completions"])
def endpoint(request, offline):
    """Its path, a body, and the same request's output offline."""
    params = SamplingParams(**SETTINGS, return_trajectory=True, logprobs=0)
    if request.param == "completions":
        return "/v1/completions", ASKED | {"prompt": "hello"}, offline.generate("hello", params)[0]
    return "/v1/chat/completions", ASKED | {"messages": HELLO}, offline.chat(HELLO, params)[0]


def test_a_reply_has_the_ids_in_vllms_places_and_counts_the_stop_token(server, endpoint):
    path, body, output = endpoint
    reply = server.http.post(path, json=body).json()
    assert (reply if "chat" in path else reply["choices"][1])["prompt_token_ids"] == output.prompt_token_ids
    for choice, answer in zip(reply["choices"], output.outputs, strict=True):
        assert choice["token_ids"] == answer.token_ids and answer.token_ids[-1] == answer.stop_reason
        assert len(answer.logprobs) == len(answer.token_ids)
        assert choice["trajectory"] == asdict(answer.trajectory)
    assert reply["usage"]["completion_tokens"] == sum(len(answer.token_ids) for answer in output.outputs)
    plain = server.http.post(path, json=body | {"return_token_ids": False, "return_trajectory": False}).text
    assert "token_ids" not in plain and "trajectory" not in plain


def test_a_stream_has_each_id_once_and_the_trajectory_at_its_end(server, endpoint):
    path, body, output = endpoint
    lines = server.http.post(path, json=body | {"stream": True}).text.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert (chunks[0] if "chat" in path else chunks[0]["choices"][0])["prompt_token_ids"] == output.prompt_token_ids
    for answer in output.outputs:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == answer.index]
        assert [token for choice in own for token in choice.get("token_ids", ())] == answer.token_ids
        assert [choice.get("trajectory") for choice in own] == [None] * (len(own) - 1) + [asdict(answer.trajectory)]


@pytest.mark.parametrize("name", ["return_token_ids", "return_trajectory"])
def test_responses_have_no_place_for_them(server, name):
    reply = server.http.post("/v1/responses", json={"input": "hello", name: True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


def test_likelihoods_are_those_of_score(server, offline):
    body = {"prompt": "hello", "continuation": [" there", [5, 6, 7]], "samples": 3, "seed": 2, "block_size": 8}
    expected = offline.score("hello", body["continuation"], SamplingParams(seed=2, block_size=8), samples=3)
    reply = server.http.post("/v1/likelihoods", json=body).json()
    assert reply["data"] == [{"index": index, "logprob": value} for index, value in enumerate(expected)]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"continuation": None}, "continuation"),
        ({"continuation": ""}, "continuation"),
        ({"continuation": [7.5]}, "continuation"),
        ({"continuation": ["a"] * 1025}, "continuation"),
        ({"prompt": ["a", "b"]}, "continuation"),
        ({"prompt": [5] * 256}, "prompt"),
        ({"samples": 0}, "samples"),
        ({"samples": 1025}, "samples"),
        ({"temperature": 0.5}, "temperature"),
    ],
)
def test_a_bad_request_for_likelihoods_is_refused_by_name(server, change, param):
    reply = server.http.post("/v1/likelihoods", json={"prompt": "hello", "continuation": "a"} | change)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
