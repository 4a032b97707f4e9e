"""Forms and tool calls in each kind of row, and as flags."""

import csv
import json
import threading

import pyarrow
import pytest
from pyarrow import parquet

from tests.batch.support import batch, by_row, write_jsonl
from tests.support import tiny_llm
from unmask import EngineConfig, ParameterError
from unmask.batch.input.readers import Record
from unmask.batch.options import RowOptions
from unmask.batch.worker import Worker
from unmask.cli.main import run
from unmask.sampler.grammar import compiler

SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "seven", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
SORT = "sort 7 3 9 1"
ROOMY = ("--model", "tests/data/sdar", "--max-model-len", "512", "--seed", "0", "--chat")


def calls_of(line):
    return [(call["name"], json.loads(call["arguments"])) for call in line["tool_calls"]]


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_each_row_may_have_its_own_form_or_tools_in_every_format(tmp_path, suffix):
    rows = [
        {"structured_outputs": {"choice": ["yes"]}},
        {"response_format": FORMAT},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {"logit_bias": {"40": 100}, "max_tokens": 2, "response_format": {"type": "text"}, "logprobs": 0},
        {},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}},
        {"tools": TOOLS},
    ]
    rows, path = [row | {"prompt": SORT} for row in rows], tmp_path / f"in.{suffix}"
    names = list({name: None for row in rows for name in row})
    cells = [{name: value if isinstance(value, str) else json.dumps(value) for name, value in r.items()} for r in rows]
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names, *([row.get(name) for name in names] for row in cells)])
    elif suffix == "parquet":  # as structs, but for the tools: Parquet has no empty struct
        rows = [row | {"tools": text.get("tools")} for row, text in zip(rows, cells, strict=True)]
        parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path)
    else:
        write_jsonl(path, rows)
    assert batch(path, tmp_path / "out.jsonl", *ROOMY, "--structured-outputs", '{"regex": "job"}') == 12
    choice, schema, call, free, default, bad, unseen = by_row(tmp_path / "out.jsonl")
    assert (choice["text"], json.loads(schema["text"]), default["text"]) == ("yes", {"n": 7}, "job")
    assert (call["text"], calls_of(call), call["finish_reason"]) == ("", [("f", {})], "tool_calls")
    assert free["token_ids"] == [40, 40] and "tool_calls" not in free and "response_format" not in free
    assert bad["error"]["message"].startswith("response_format") and "uniqueItems" in bad["error"]["message"]
    assert "chat template ignores them" in unseen["error"]["message"]


def test_openai_lines_take_the_servers_fields_and_the_jobs_flags(tmp_path):
    bodies = [{"response_format": FORMAT, "tool_choice": "none"}, {}]
    chat = {"messages": [{"role": "user", "content": SORT}]}
    lines = [{"custom_id": n, "url": "/v1/chat/completions", "body": chat | body} for n, body in enumerate(bodies)]
    flags = ("--tools", json.dumps(TOOLS), "--tool-choice", "f")
    assert batch(write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", *ROOMY, *flags) == 0
    answer, call = (line["response"]["body"]["choices"][0]["message"] for line in by_row(tmp_path / "out.jsonl"))
    assert json.loads(answer["content"]) == {"n": 7} and call["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.parametrize(
    ("flag", "given", "more"),
    [
        ("--structured-outputs", {"json": SCHEMA}, ()),
        ("--response-format", FORMAT, ()),
        ("--tools", [{"function": {"name": "f", "parameters": SCHEMA}}], ("--tool-choice", "f")),
    ],
)
def test_a_job_does_not_resume_once_its_schemas_file_has_changed_nor_start_with_a_bad_one(
    tmp_path, capsys, flag, given, more
):
    input, file = write_jsonl(tmp_path / "in.jsonl", [{"prompt": SORT}]), tmp_path / "form.json"
    statuses = []
    for output, rule in (("a", '"const": 7'), ("a", '"const": 7'), ("a", '"const": 8'), ("b", '"not": {}')):
        file.write_text(json.dumps(given).replace('"const": 7', rule))
        statuses.append(batch(input, tmp_path / output, *ROOMY, flag, f"@{file}", *more))
    printed = capsys.readouterr().err
    assert statuses == [0, 0, 1, 1] and "other settings" in printed and "cannot be enforced" in printed


def test_the_engine_answers_other_rows_while_a_grammar_compiles(monkeypatch):
    release, compile_ = threading.Event(), compiler.try_grammar
    monkeypatch.setattr(compiler, "try_grammar", lambda *arguments: release.wait(60) and compile_(*arguments))
    worker = Worker(EngineConfig(device="cpu"), RowOptions())
    rows = [{"prompt": SORT, "structured_outputs": {"choice": ["1"]}}, {"prompt": SORT}]
    order = []
    for results in worker.run(Record(number, number, row) for number, row in enumerate(rows, 1)):
        order += [json.loads(result.line)["text"] for result in results]
        if results:
            release.set()
    worker.close()
    assert order == ["1 3 7 9", "1"]


@pytest.mark.parametrize(
    ("last", "is_indexed"),
    [
        ({"prompt": SORT, "structured_outputs": {"choice": ["1"]}}, True),
        ({"custom_id": 1, "url": "/v1/completions", "body": {"prompt": SORT, "response_format": FORMAT}}, True),
        ({"prompt": SORT, "structured_outputs": None}, False),
    ],
)
def test_a_job_indexes_the_vocabulary_before_any_row_runs_and_only_for_a_grammar(
    tmp_path, monkeypatch, last, is_indexed
):
    events, index, add = [], compiler.Vocabulary, Worker.add
    monkeypatch.setattr(compiler, "Vocabulary", lambda *arguments: events.append("index") or index(*arguments))
    monkeypatch.setattr(Worker, "add", lambda *arguments: events.append("row") or add(*arguments))
    first = last | {"custom_id": 0, "body": {"prompt": SORT}} if "body" in last else {"prompt": SORT}
    assert batch(write_jsonl(tmp_path / "in.jsonl", [first, last]), tmp_path / "out.jsonl", *ROOMY[:-1]) == 0
    assert events == ["index"] * is_indexed + ["row", "row"]


def test_generate_prints_an_answer_in_its_form_or_its_calls(capsys):
    assert run(["generate", *ROOMY, "--response-format", json.dumps(FORMAT), SORT]) == 0
    assert json.loads(capsys.readouterr().out) == {"n": 7}
    forced = ["generate", *ROOMY, "--tools", json.dumps(TOOLS), "--tool-choice", "f", SORT]
    assert run(forced) == 0 and calls_of({"tool_calls": [json.loads(capsys.readouterr().out)]}) == [("f", {})]
    assert run([*forced, "--json"]) == 0 and calls_of(json.loads(capsys.readouterr().out)["outputs"][0]) == [("f", {})]
    assert (
        run(["generate", "--structured-outputs", "@missing.json", SORT]) and "missing.json" in capsys.readouterr().err
    )


def test_an_offline_chat_says_that_its_template_ignores_tools():
    with pytest.raises(ParameterError, match="chat template ignores them") as refusal:
        tiny_llm().chat([{"role": "user", "content": SORT}], tools=TOOLS)
    assert refusal.value.param == "tools"
