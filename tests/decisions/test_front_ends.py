"""The same decision through the server and its official client, batch files, the command and AsyncLLM."""

import asyncio
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from tests.batch.support import batch, by_row, write_jsonl
from tests.decisions.support import QUESTIONS, REQUEST
from tests.diffusion_gemma import tiny
from tests.server.support import MODEL, serving
from unmask import AsyncLLM
from unmask.cli.main import run
from unmask.decisions import DecisionRequest, decide

SIZES = {"max_model_len": 4096, "num_pages": 512}
ROUTE = "/v1/systemone"


@pytest.fixture(scope="module")
def server(gemma):
    with serving(gemma, api_key="secret", engine=SIZES) as remote:
        remote.http.headers["Authorization"] = "Bearer secret"
        yield remote


@pytest.fixture(scope="module")
def answers(llm):
    return llm.decide(**REQUEST)["answers"]


@pytest.mark.parametrize("state", ["short", "long enough to be compressed " * 50], ids=["plain", "zstd"])
def test_the_official_client(server, llm, state):
    kinds = {"noul": Noul, "choice": Choice, "score": Score}
    questions = {key: kinds[question["type"]](**question) for key, question in QUESTIONS.items()}
    with TypeSafeClient(api_key="secret", base_url=server.url, compression="zstd") as client:
        result = client.system_one(state=state, questions=questions)
        assert [model.name for model in client.models.list().models] == [MODEL]
    expected = llm.decide(state, QUESTIONS)["answers"]
    assert result.nouls["refund"].noul == expected["refund"]["noul"]
    assert result.choices["team"].probabilities == expected["team"]["probabilities"]
    assert result.scores["anger"].score == expected["anger"]["score"]
    assert result.model == MODEL and result.request_id


def test_images_are_data_urls_and_never_files(server, llm, tmp_path):
    tiny.picture().save(path := tmp_path / "picture.png")
    reply = server.http.post(ROUTE, json=REQUEST | {"images": [tiny.data_url(tiny.picture())]})
    assert reply.json()["answers"] == llm.decide(**REQUEST, images=[path])["answers"]
    refusal = server.http.post(ROUTE, json=REQUEST | {"images": [str(path)]})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (422, "images")


def test_a_faulty_schema_gets_422_naming_the_question(server):
    reply = server.http.post(ROUTE, json=REQUEST | {"questions": QUESTIONS | {"odd": {"type": "span"}}})
    assert reply.status_code == 422 and "'odd'" in reply.json()["error"]["message"]
    assert server.http.post(ROUTE, content=b"{").status_code == 422


def test_compressed_bodies_that_are_damaged_huge_or_of_another_kind(server):
    bodies = [("zstd", b"not zstd", 400), ("zstd", zstandard.compress(b" " * 2**26), 413), ("gzip", b"{}", 400)]
    for encoding, body, status in bodies:
        assert server.http.post(ROUTE, content=body, headers={"Content-Encoding": encoding}).status_code == status


def test_async_llm(gemma, answers):
    with AsyncLLM(gemma, device="cpu", **SIZES) as llm:
        assert asyncio.run(llm.run_rounds(decide(llm.inputs, DecisionRequest.parse(REQUEST))))["answers"] == answers


def test_a_batch_file_mixes_decisions_with_prompts(gemma, answers, tmp_path):
    rows = [
        REQUEST | {"note": "kept"},
        {"prompt": "hi", "questions": "only carried", "max_tokens": 2},
        REQUEST | {"questions": {"odd": {"type": "box"}}},
        {"custom_id": "x", "method": "POST", "url": ROUTE, "body": REQUEST},
    ]
    assert batch(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", "--model", gemma) == 11
    decision, prompt, faulty, line = by_row(tmp_path / "out.jsonl")
    assert decision["answers"] == line["response"]["body"]["answers"] == answers and decision["note"] == "kept"
    assert prompt["questions"] == "only carried" and prompt["error"] is None
    assert "'odd'" in faulty["error"]["message"] and faulty["error"]["line"] == 3


def test_tables_hold_questions_as_json_text(gemma, answers, tmp_path):
    row = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in REQUEST.items()
    }
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "text.parquet")
    pq.write_table(pa.Table.from_pylist([REQUEST]), tmp_path / "nested.parquet")
    results = []
    for name in ("in.csv", "text.parquet", "nested.parquet"):
        batch(tmp_path / name, tmp_path / f"{name}.jsonl", "--model", gemma)
        results += by_row(tmp_path / f"{name}.jsonl")
    assert [result["answers"] for result in results] == [answers, answers, None]
    assert "must be JSON text" in results[2]["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command(gemma, answers, tmp_path, capsys, encoding):
    path = tmp_path / "request.json"
    path.write_text(json.dumps(REQUEST | {"instructions": "overridden"}, ensure_ascii=False), encoding=encoding)
    assert run(["decide", str(path), "--model", str(gemma), "--device", "cpu", "--instructions", "Be strict."]) == 0
    assert json.loads(capsys.readouterr().out)["answers"] == answers
    assert run(["decide", "--state", "s", "--questions", '{"q": {"type": "box"}}']) == 1
    assert capsys.readouterr().err.startswith("unmask: question 'q': type must be")


def test_the_command_and_a_table_refuse_an_id_that_is_given_twice(capsys, tmp_path):
    twice = '{"q": {"type": "noul"}, "q": {"type": "noul"}}'
    assert run(["decide", "--state", "s", "--questions", twice]) == 1
    assert "the key 'q' twice" in capsys.readouterr().err
    assert batch(write_jsonl(tmp_path / "in.jsonl", [{"state": "s", "questions": twice}]), tmp_path / "out") == 11
    assert "the key 'q' twice" in by_row(tmp_path / "out")[0]["error"]["message"]
