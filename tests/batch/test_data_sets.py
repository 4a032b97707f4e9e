"""Shards, templates, and the order in which rows run."""

import gzip
import io
import json
import random
from types import SimpleNamespace

import pyarrow
import pytest
from pyarrow import parquet

from tests.batch.support import SAMPLED, batch, by_row, read_jsonl, write_jsonl
from tests.support import tiny_llm
from unmask import SamplingParams
from unmask.batch.input import survey
from unmask.batch.input.columns import Columns
from unmask.batch.input.readers import Record
from unmask.batch.worker import Worker
from unmask.errors import ParameterError


@pytest.fixture
def rows(unbroken):
    return read_jsonl(unbroken.input)[:12]


@pytest.mark.slow
def test_a_folder_a_glob_and_repeated_inputs_read_as_one_file(unbroken, rows, tmp_path, capsys):
    (data := tmp_path / "data [1]" / "b").mkdir(parents=True)
    write_jsonl(data / "1.jsonl", rows[8:])
    write_jsonl(data / "0.jsonl", [])
    (data.parent / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "x", rows[4:8]).read_bytes()))
    for name in ("_SUCCESS", ".hidden.jsonl", "README.md"):
        (data / name).write_text("not data")
    for n in (1, 0):
        parquet.write_table(pyarrow.Table.from_pylist(rows[2 * n : 2 * n + 2]), tmp_path / f"part-{n}.parquet")
    output = data / "out.jsonl"  # inside the input, which it does not join
    command = (tmp_path / "part-*.parquet", output, "--input", data.parent, *SAMPLED)
    assert batch(*command) == 0 and by_row(output) == unbroken.lines[:12]
    assert "left out for their endings: 1, such as" in capsys.readouterr().err
    write_jsonl(output, by_row(output)[1::2])
    assert batch(*command) == 0 and by_row(output) == unbroken.lines[:12]
    assert "6 of 12 rows are done" in capsys.readouterr().err
    write_jsonl(data / "1.jsonl", rows[9:])
    assert batch(*command) == 1 and "the input has changed" in capsys.readouterr().err


def test_rows_without_ids_are_numbered_across_files_and_an_error_names_its_file(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}] * 2)
    second = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a"}, {"prompt": ""}])
    assert batch(tmp_path, tmp_path / "out.jsonl", "--max-tokens", 1) == 11
    lines = by_row(tmp_path / "out.jsonl")
    assert [line["id"] for line in lines] == [1, 2, 3, 4]
    assert (lines[3]["error"]["file"], lines[3]["error"]["line"]) == (str(second), 2)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jsonl": '{"prompt": "a"}', "b.jsonl.xz": "?"}, "b.jsonl.xz may have rows too"),
        ({"a.csv": "id,prompt\n7,a\n7,b"}, "'7' on lines 2 and 3. To answer each of these rows anyway"),
        ({"a.jsonl": '{"prompt": "a"}', "b.jsonl": '{"prompt": "a", "id": 5}'}, "b.jsonl has the column 'id'"),
        ({"a.jsonl": '{"prompt": "a"}', "b.jsonl": '{"text": "a"}'}, "b.jsonl: no row has 'prompt'"),
        ({"a.jsonl": '{"prompt": "a"}', "b.jsonl": '{"custom_id": 5, "url": ""}'}, "b.jsonl has OpenAI Batch lines"),
        ({"a.csv": "prompt\na", "README.txt": "Our data"}, "README.txt is text and a.csv is csv"),
        ({"a.csv": "id,prompt\n7,a", "b.csv": "id,prompt\n8,a\n7,a"}, "'7' on line 2 of a.csv and line 3 of b.csv"),
        ({"a.md": "a"}, "no file there ends in .jsonl"),
    ],
)
def test_shards_that_do_not_belong_together_are_named_before_the_model_loads(
    tmp_path, monkeypatch, capsys, files, cause
):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert batch(".", "out.parquet", "--model", tmp_path) == 1
    assert cause in capsys.readouterr().err and {path.name for path in tmp_path.iterdir()} == set(files)


def test_a_file_given_twice_is_refused_and_a_repeated_id_may_be_allowed(tmp_path, capsys):
    one, other = (write_jsonl(tmp_path / name, [{"id": 1, "prompt": "a"}]) for name in ("a.jsonl", "b.jsonl"))
    assert batch(tmp_path, tmp_path / "out.jsonl", "--input", one) == 1 and "a.jsonl twice" in capsys.readouterr().err
    assert batch(one, tmp_path / "out.jsonl", "--input", other, "--allow-repeated-ids", "--max-tokens", 1) == 0
    assert [line["id"] for line in by_row(tmp_path / "out.jsonl")] == [1, 1]


def test_a_truncated_archive_keeps_the_rows_that_are_answered(unbroken, rows, tmp_path, capsys):
    whole = gzip.compress(write_jsonl(tmp_path / "x", rows).read_bytes())
    input, output = tmp_path / "in.jsonl.gz", tmp_path / "out.jsonl"
    input.write_bytes(whole)
    assert batch(input, output, *SAMPLED) == 0
    before = write_jsonl(output, by_row(output)[:9]).read_bytes()
    input.write_bytes(whole[:-20])
    assert batch(input, output, *SAMPLED) == 1 and output.read_bytes() == before
    assert "in.jsonl.gz: the archive is cut short" in capsys.readouterr().err
    input.write_bytes(whole)
    assert batch(input, output, *SAMPLED) == 0 and by_row(output) == unbroken.lines[:12]


def test_a_job_reads_standard_input_and_writes_standard_output(unbroken, rows, tmp_path, monkeypatch, capsys):
    data = write_jsonl(tmp_path / "x", rows).read_bytes()
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO(data)))
    assert batch("-", "-", *SAMPLED, "--ordered") == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == unbroken.lines[:12]


def test_a_template_and_a_system_message_make_the_chat_that_the_api_would_get(tmp_path, capsys):
    (tmp_path / "prompt.j2").write_text("{{ task }} {{ row['the word'] }}{% if n %}{{ n }}{% endif %}\n")
    table = "Task,the word,n,temperature\nreverse,planet,,hot\nupper,{{ 7 * 7 }},007,\nupper,,,\n"
    (input := tmp_path / "in.csv").write_text(table)
    flags = ["--template", f"@{tmp_path}/prompt.j2", "--system", "Be brief.", "--no-row-params", "--max-tokens", 8]
    output = tmp_path / "out.jsonl"
    assert batch(input, output, *flags) == 11
    *lines, empty = by_row(output)
    for line, text in zip(lines, ["reverse planet", "upper {{ 7 * 7 }}007"], strict=True):
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        (expected,) = tiny_llm("demo").chat(chat, SamplingParams(max_tokens=8))
        assert line["text"] == expected.outputs[0].text
        assert line["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert (lines[0]["temperature"], lines[1]["n"], lines[1]["the word"]) == ("hot", "007", "{{ 7 * 7 }}")
    assert "the word" in empty["error"]["message"]
    assert batch(input, output, *flags) == 11
    (tmp_path / "prompt.j2").write_text("{{ task }}")
    assert batch(input, output, *flags) == 1 and "--template was" in capsys.readouterr().err


def test_a_template_prints_no_null_changes_no_cell_and_prefers_a_field_to_a_method():
    def prompt(template, **fields):
        return Columns(template=template).prompt_of(fields)[0]

    assert prompt("{{ a.items }} {{ b | default('-') }} {{ a | tojson }}", a={"items": "é"}, b=None) == (
        'é - {"items": "é"}'
    )
    for template in ("{{ a.b }}", "{{ a.clear() }}", "{{ a | length / 0 }}", "{% include a %}"):
        with pytest.raises(ParameterError, match="the template"):
            prompt(template, a={"b": None})


def test_a_rows_own_system_message_comes_before_the_flag():
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "a"}]
    assert Columns(system="flag").prompt_of({"messages": own}) == (own, True)
    assert Columns(system="flag").prompt_of({"messages": own[1:]})[0] == [own[0] | {"content": "flag"}, own[1]]


def test_several_greedy_answers_get_one_warning(tmp_path, capsys):
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "n": 2}] * 3)
    for temperature, warnings in ((0, 1), (1, 0)):
        assert batch(input, tmp_path / f"out{temperature}.jsonl", "--temperature", temperature, "--max-tokens", 1) == 0
        assert capsys.readouterr().err.count("answers will be equal") == warnings


def test_each_shared_prefix_is_computed_once_though_the_pool_holds_few(tmp_path, monkeypatch):
    rows = [{"topic": letter * 160, "n": n} for letter in "abcdef" for n in range(4)]
    random.Random(0).shuffle(rows)
    computed, close = [], Worker.close
    monkeypatch.setattr(Worker, "close", lambda worker: computed.append(worker.engine.stats().rows) or close(worker))
    flags = ("--template", "{{ topic }}{{ n }}", "--no-row-params", "--max-tokens", 1, "--num-pages", 26)
    assert batch(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", *flags, "--max-num-seqs", 2) == 0
    assert computed[0] <= 6 * 160 + 24 * 16


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 3), ("MAX_CHARACTERS", 3000)])
def test_rows_are_ordered_only_within_a_bounded_window(monkeypatch, limit, value):
    monkeypatch.setattr(survey, limit, value)
    fields = ({"prompt": letter * 200, "image": {"bytes": b"0" * 700}} for letter in "babaab")
    records = (Record(n, n, row) for n, row in enumerate(fields, 1))
    found = survey.by_prefix(records, Columns())
    assert [record.number for record in next(found)] == [2, 1, 3] and next(records).number == 4
