"""Answers that a limit cut short are counted, fail if they had a form, and are redone under a larger limit."""

import json

import pytest
from pyarrow import parquet

from tests.batch.support import batch, by_row, stored, write_jsonl
from tests.support import SDAR
from unmask.batch.output.jsonl import Output

WORDS = ("sky", "journey", "sea", "planet")
UPPER = [word.upper() for word in WORDS]
NAMES = ["out.jsonl", "out.parquet", "out.jsonl.gz"]
SCHEMA = {"type": "object", "properties": {"verdict": {"const": "good"}}, "required": ["verdict"]}
FORM = {"json": SCHEMA | {"additionalProperties": False}, "disable_any_whitespace": True}


@pytest.fixture
def input(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"upper {word}"} for word in WORDS])


def texts(path):
    return [row["text"] for row in stored(path)]


@pytest.mark.parametrize(
    ("name", "tight", "roomy"),
    [
        ("out.jsonl", ("--max-tokens", 5), ("--max-tokens", 16)),
        ("out.parquet", ("--max-tokens", 5), ()),
        ("out.jsonl.gz", ("--max-model-len", 18), ()),
    ],
)
def test_a_larger_limit_redoes_just_the_cut_rows(input, tmp_path, capsys, name, tight, roomy):
    job = input, (output := tmp_path / name), "--chat"
    assert batch(*job, *tight) == 0 and "4 answered, 0 failed, 2 cut short" in capsys.readouterr().err
    assert batch(*job, *tight, "--retry-failed") == 0 and "\n0 rows in" in capsys.readouterr().err
    assert batch(*job, *roomy) == 1 and "only --retry-failed allows" in capsys.readouterr().err
    assert batch(*job, *roomy, "--retry-failed") == 0
    printed = capsys.readouterr().err
    assert "\n2 rows in" in printed and "cut short" not in printed and texts(output) == UPPER
    assert batch(*job, *roomy) == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_retry_that_is_stopped_goes_on_and_redoes_no_row_twice(input, tmp_path, monkeypatch, capsys, name):
    job, append = (input, output := tmp_path / name, "--chat", "--max-num-seqs", 1, "--max-tokens"), Output.append
    assert batch(*job, 2) == 0

    def stop_at_the_second(self, results):
        if self.done == 2:
            raise KeyboardInterrupt
        append(self, results)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", stop_at_the_second)
        assert batch(*job, 5, "--retry-failed") == 130
    assert batch(*job, 5, "--retry-failed") == 0 and "resuming: 2 of 4" in capsys.readouterr().err
    assert texts(output) == [word[:5] for word in UPPER]
    assert batch(*job, 5, "--retry-failed") == 0 and "\n0 rows in" in capsys.readouterr().err


def test_a_limit_below_the_models_own_never_shortens_an_answer(tmp_path):
    job = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "upper sky"}]), tmp_path / "out.jsonl", "--ignore-eos"
    assert batch(*job) == 0
    (before,) = by_row(job[1])
    assert before["finish_reason"] == "length"
    assert batch(*job, "--max-tokens", 3, "--retry-failed") == 0 and by_row(job[1]) == [before]


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_retry_of_the_first_rows_drops_no_later_one(input, tmp_path, capsys, name):
    job = input, (output := tmp_path / name), "--chat", "--retry-failed", "--max-tokens"
    assert batch(*job, 4, "--limit", 2) == batch(*job, 5, "--limit", 2) == batch(*job, 5) == 0
    assert batch(*job, 16, "--limit", 2) == 1 and "leave out --limit" in capsys.readouterr().err
    assert texts(output) == [word[:5] for word in UPPER]


@pytest.mark.parametrize("name", NAMES[:2])
def test_every_kind_of_row_is_counted_and_fails_only_if_it_had_a_form(tmp_path, capsys, name):
    chat = {"messages": [{"role": "user", "content": "upper journey"}]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": FORM["json"]}}]
    free = [
        chat,
        {"custom_id": "a", "url": "/v1/chat/completions", "body": chat | {"n": 2, "temperature": 0.1}},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "upper journey"}},
        {"custom_id": "c", "url": "/v1/responses", "body": {"input": "upper journey"}},
    ]
    formed = [
        chat | {"structured_outputs": FORM},
        chat | {"structured_outputs": {"choice": ["a long answer"]}},
        chat | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
        {"custom_id": "d", "url": "/v1/chat/completions", "body": chat | {"structured_outputs": FORM}},
    ]
    job = write_jsonl(tmp_path / "in.jsonl", free + formed), (output := tmp_path / name), "--model", SDAR
    status = batch(*job, "--max-tokens", 3, "--seed", 0)
    assert status == 14 and type(status) is int  # `sys.exit` would print a NumPy integer, and exit with 1
    assert "4 answered, 4 failed, 8 cut short" in capsys.readouterr().err
    assert ["cut short" in str(row["error"]) for row in stored(output)] == [False] * 4 + [True] * 4
    if name == "out.parquet":
        assert parquet.read_table(output)["finish_reason"].to_pylist() == ["length"] * 8
    assert batch(*job, "--max-tokens", 200, "--seed", 0, "--retry-failed") == 0
    assert json.loads(stored(output)[4]["text"]) == {"verdict": "good"}


def test_cut_answers_are_counted_on_standard_output(input, capsys):
    assert batch(input, "-", "--chat", "--max-tokens", 5) == 0 and "2 cut short" in capsys.readouterr().err
