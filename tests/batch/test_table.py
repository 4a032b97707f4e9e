"""Parquet output: the input's columns as they were, and the answer's fields with their types."""

import datetime
import json
import math
from decimal import Decimal
from typing import Literal

import pandas
import pyarrow
import pydantic
import pytest
from pyarrow import bool_, feather, float64, int64, list_, parquet, string, struct

from tests.batch.support import SAMPLED, batch, by_row, shuffles, stored, write_jsonl
from tests.support import SDAR
from unmask.batch.output.jsonl import Output
from unmask.batch.output.parsed import JSON_TEXT, as_cell, type_of

ANSWER = ["text", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error", "row"]


def exactly(**fields):
    properties = {name: {"const": value} for name, value in fields.items()}
    schema = {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}
    return {"json": schema, "disable_any_whitespace": True}


def test_the_inputs_columns_keep_their_names_and_types_and_join_back(tmp_path):
    given = pyarrow.table(
        {
            "id": [2**60, 7],
            "prompt": pyarrow.array(["upper moon", "upper sky"], pyarrow.large_string()),
            "max_tokens": pyarrow.array([9, None], pyarrow.int16()),
            "when": pyarrow.array([1, None], pyarrow.timestamp("ns", "Asia/Tokyo")),
            "day": [datetime.date(2020, 2, 29), None],
            "price": [Decimal("1.10"), Decimal("2.25")],
            "score": pyarrow.array([math.inf, 0.1], pyarrow.float32()),
            "blob": [b"\xff", b""],
            "kind": pyarrow.array(["a", "b"]).dictionary_encode(),
            "choices": [["A", "B"], []],  # an answer has these two only if it needs them
            "answers": [{"start": 1}, None],
        }
    )
    parquet.write_table(given, input := tmp_path / "in.parquet")
    output = tmp_path / "out.parquet"
    assert batch(input, output, "--chat") == 0
    table = parquet.read_table(output)
    assert table.column_names == given.column_names + ANSWER and table.select(given.column_names).equals(given)
    assert table.schema.metadata[b"unmask.format_version"] == b"2"
    joined = pandas.read_parquet(input).merge(pandas.read_parquet(output)[["id", "text"]], on="id")
    assert list(joined["text"]) == ["MOON", "SKY"]


def test_a_column_with_an_answers_name_is_renamed_and_a_broken_row_has_its_place(tmp_path, caplog):
    (input := tmp_path / "in.jsonl").write_text('{"prompt": "upper sky", "text": 1, "input_text": 2}\n\n{"prompt\n')
    output = tmp_path / "out.parquet"
    assert batch(input, output, "--chat") == 11
    good, broken = stored(output)
    assert [good[name] for name in ("id", "text", "input_text", "input_input_text")] == [1, "SKY", 2, 1]
    assert (broken["id"], broken["prompt"]) == (2, None) and "not valid JSON" in broken["error"]
    assert broken["error_details"] == {"code": "invalid_row", "line": 3, "file": None}
    assert "the input's 'text' is 'input_input_text'" in caplog.text


def test_no_two_columns_differ_by_case_alone(tmp_path):
    """DuckDB ignores case, so `select ID, text` would give the row's number and the input's text."""
    input = write_jsonl(tmp_path / "in.jsonl", [{"ID": 40, "prompt": "upper sky", "Text": "given"}])
    assert batch(input, tmp_path / "out.parquet", "--chat") == 0
    (row,) = stored(tmp_path / "out.parquet")
    assert list(row) == ["ID", "prompt", "input_Text", *ANSWER]
    assert (row["ID"], row["input_Text"], row["text"]) == (40, "given", "SKY")


def test_datasets_gets_its_labels_names_back_unless_the_shards_disagree_on_them(tmp_path):
    datasets = pytest.importorskip("datasets")
    tone, text = datasets.ClassLabel(names=["sad", "glad"]), datasets.Value("string")
    for name, topics in (("a", ["moon", "sky"]), ("b", ["sky", "moon"])):
        features = datasets.Features(prompt=text, tone=tone, topic=datasets.ClassLabel(names=topics))
        rows = datasets.Dataset.from_dict({"prompt": ["upper sky"], "tone": [1], "topic": [0]}, features)
        rows.to_parquet(tmp_path / f"{name}.parquet")
    assert batch(tmp_path, tmp_path / "out.parquet", "--chat") == 0
    found = datasets.Features.from_arrow_schema(parquet.read_schema(tmp_path / "out.parquet"))
    assert (found["tone"], found["topic"], found["text"]) == (tone, datasets.Value("int64"), text)


def test_arrow_types_that_parquet_cannot_store_keep_their_values(tmp_path):
    view, words = pyarrow.string_view(), ["a", "b", "a"]
    given = pyarrow.table(
        {
            "prompt": pyarrow.array(["upper sky"] * 3, view),  # Polars writes its text, lists and categories so
            "chat": pyarrow.array([[{"role": "user"}], [], None], pyarrow.large_list(struct({"role": view}))),
            "kind": pyarrow.DictionaryArray.from_arrays(pyarrow.array([0, 1, 0], "uint32"), pyarrow.array(words, view)),
            "blob": pyarrow.array([b"\xff"] * 3, pyarrow.binary_view()),
            "tags": pyarrow.array([[("k", "v")], [], None], pyarrow.map_(string(), view)),
            "runs": pyarrow.RunEndEncodedArray.from_arrays([1, 2, 3], words),
            "span": pyarrow.array([(1, 2, 3)] * 3, pyarrow.month_day_nano_interval()),
        }
    )
    feather.write_feather(given, input := tmp_path / "in.arrow")
    output = tmp_path / "out.parquet"
    expected = [row | {"span": "[1, 2, 3]"} for row in given.to_pylist()]
    for limit in (2, 3):
        assert batch(input, output, "--chat", "--limit", limit) == 0
        assert parquet.read_table(output).select(given.column_names).to_pylist() == expected[:limit]


def test_an_input_that_makes_no_table_is_refused_before_it_is_answered(tmp_path, capsys):
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a"} | dict.fromkeys(map(str, range(20_000)))])
    assert batch(input, tmp_path / "out.parquet") == 1 and "too many for a table" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [input]


def test_the_answers_columns_hold_what_its_line_holds(tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": exactly(a=1)["json"]}}]
    rows = [{"n": 3, "logprobs": 1}, {}, {"tools": json.dumps(tools), "tool_choice": "required", "max_tokens": 80}]
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "hi"} | row for row in rows])
    for name in ("out.jsonl", "out.parquet"):
        assert batch(input, tmp_path / name, *SAMPLED, "--model", SDAR) == 0
    lines, table = by_row(tmp_path / "out.jsonl"), stored(tmp_path / "out.parquet")
    for line, row in zip(lines, table, strict=True):
        for answer, cells in zip([line, *line.get("choices", [line])], [row, *row["choices"]], strict=True):
            assert all(cells[name] == answer.get(name) for name in ("text", "finish_reason", "token_ids", "tool_calls"))
            scores = [{str(score.pop("token_id")): score for score in token} for token in cells["logprobs"] or ()]
            assert scores == answer.get("logprobs", [])
        assert row["completion_tokens"] == line["usage"]["completion_tokens"]
    assert [len(row["choices"]) for row in table] == [3, 1, 1] and table[2]["tool_calls"][0]["name"] == "f"


def test_an_openai_line_has_its_custom_id_its_parsed_answer_and_its_whole_response(tmp_path):
    body = {"messages": [{"role": "user", "content": "hi"}], "structured_outputs": exactly(a=1)}
    lines = [{"custom_id": id, "url": url, "body": body} for id, url in (("a", "/v1/chat/completions"), ("b", "/v1/x"))]
    output = tmp_path / "out.parquet"
    assert batch(write_jsonl(tmp_path / "in.jsonl", lines), output) == 11
    answered, refused = stored(output)
    assert (answered["id"], answered["parsed"], refused["id"]) == ("a", {"a": 1}, "b") and refused["error"]
    assert json.loads(answered["response"])["body"]["choices"][0]["message"]["content"] == answered["text"]


def test_parsed_is_a_struct_and_null_in_a_cut_row(tmp_path):
    rows = [{"prompt": "hi"}, {"prompt": "hi", "max_tokens": 2}, {"prompt": "hi", "n": 2}]
    form = json.dumps(exactly(tone="good", stars=4))
    job = write_jsonl(tmp_path / "in.jsonl", rows), (output := tmp_path / "out.parquet"), "--structured-outputs", form
    for retry in ((), ("--retry-failed",)):  # the second time, the first and last rows come from the table
        assert batch(*job, "--max-tokens", 40, *retry) == 11
        table, value = parquet.read_table(output), {"tone": "good", "stars": 4}
        assert table["parsed"].type == struct({"tone": string(), "stars": int64()})
        assert table["parsed"].to_pylist() == [value, None, value]
        assert [choice["parsed"] for choice in table["choices"][2].as_py()] == [value, value]


@pytest.mark.parametrize(
    ("second", "is_struct"), [({"a": 2}, True), ({"b": "x"}, False), ({"a": "\u00e9"}, False)], ids=str
)
def test_rows_own_schemas_give_a_struct_if_they_agree_and_otherwise_json_text(tmp_path, caplog, second, is_struct):
    values = [{"a": 1}, second]
    rows = [{"prompt": "hi", "structured_outputs": exactly(**value)} for value in values] + [{"prompt": "upper sky"}]
    job = write_jsonl(tmp_path / "in.jsonl", rows), (output := tmp_path / "out.parquet"), "--max-tokens", 40
    assert batch(*job, "--limit", 1) == 0 and [row["parsed"] for row in stored(output)] == [{"a": 1}]
    assert batch(*job) == 0
    *parsed, free = (row["parsed"] for row in stored(output))
    assert (parsed if is_struct else list(map(json.loads, parsed))) == values and free is None
    assert ("because of row 2" in caplog.text) != is_struct


def test_a_value_that_the_struct_cannot_hold_is_kept_whole(tmp_path, caplog):
    form = {"json": {"properties": {"a": {"const": 1}}, "type": "object", "required": ["a", "b"]}}
    form["json"]["allOf"] = [{"properties": {"a": {}, "b": {"const": 2}}, "additionalProperties": False}]
    input, output = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "hi"}]), tmp_path / "out.parquet"
    form = json.dumps(form | {"disable_any_whitespace": True})
    assert batch(input, output, "--structured-outputs", form, "--max-tokens", 40) == 0
    assert json.loads(stored(output)[0]["parsed"]) == {"a": 1, "b": 2} and "holds JSON text" in caplog.text


class Person(pydantic.BaseModel):
    name: str
    age: int | None


class Review(pydantic.BaseModel):
    tone: Literal["good", "bad"]
    score: int | float
    people: list[Person]
    author: Person | None
    sure: bool
    either: int | str
    counts: dict[str, int]
    pair: tuple[int, str]
    replies: list["Review"]


def test_a_pydantic_model_has_types_where_it_fixes_them_and_json_text_elsewhere():
    person = struct({"name": string(), "age": int64()})
    fixed = {"tone": string(), "score": float64(), "people": list_(person), "author": person, "sure": bool_()}
    open = {"either": JSON_TEXT, "counts": JSON_TEXT, "pair": JSON_TEXT, "replies": list_(JSON_TEXT)}
    kind = type_of(json.dumps(Review.model_json_schema()))
    assert kind == struct(fixed | open)
    text = '{"score": 3, "people": [{"age": 1e1}], "either": "7", "counts": {"a": 1}}'
    cell = pyarrow.array([as_cell(text, kind)], kind)[0].as_py()
    assert (cell["people"], cell["either"], cell["counts"]) == ([{"name": None, "age": 10}], '"7"', '{"a": 1}')


@pytest.mark.parametrize(("text", "kind"), [(str(2**63), int64()), ("1e999", int64()), ('"\\ud800"', string())])
def test_a_value_is_never_bent_to_fit_its_type(text, kind):
    with pytest.raises(ValueError):
        as_cell(text, kind)


def test_a_schema_whose_references_multiply_gets_a_type_of_bounded_size():
    levels = {
        str(n): {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "abcdefghijklmnop"}} for n in range(9)
    }
    assert len(str(type_of(json.dumps({"$ref": "#/$defs/0", "$defs": levels})))) < 100_000


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl.zst"])
def test_a_finished_job_runs_again_without_writing_a_byte(tmp_path, monkeypatch, name):
    job = shuffles(tmp_path / "in.jsonl", 3), tmp_path / name
    assert batch(*job) == 0
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    monkeypatch.setattr(Output, "append", lambda *_: pytest.fail("a row was unpacked"))
    assert batch(*job) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before
