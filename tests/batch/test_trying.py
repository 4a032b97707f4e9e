"""Trying a job before the whole of it runs: --dry-run, --limit, and shards that come later."""

import json

import pytest
from pyarrow import parquet

from tests.batch.support import SAMPLED, batch, by_row, read_jsonl, write_jsonl
from tests.server.support import with_tool_format
from tests.support import DATA, edited_copy, tiny_llm
from unmask import SamplingParams
from unmask.cli.main import run

CHAT = [{"role": "user", "content": "upper moon"}]


def texts(output):
    rows = parquet.read_table(output).to_pylist() if output.suffix == ".parquet" else by_row(output)
    return [(row["id"], row["text"]) for row in rows]


@pytest.mark.parametrize("name", ["sdar", "llada", "dream", "nemotron", "llada2"])
def test_a_dry_run_shows_the_prompts_that_the_model_gets_and_needs_no_weights(tmp_path, capsys, name):
    model = edited_copy(DATA / name, tmp_path / name)
    for file in model.glob("*.safetensors"):
        file.unlink()
    input = write_jsonl(tmp_path / "in.jsonl", [{"word": "moon"}] * 7)
    assert (
        batch(
            input, tmp_path / "out.parquet", "--model", model, "--template", "upper {{ word }}", "--chat", "--dry-run"
        )
        == 0
    )
    shown = capsys.readouterr().out
    (real,) = tiny_llm(DATA / name).chat(CHAT, SamplingParams(max_tokens=1))
    assert shown == "".join(f"--- row {n}: {len(real.prompt_token_ids)} tokens\n{real.prompt}\n" for n in range(1, 6))
    assert sorted(tmp_path.iterdir()) == sorted([model, input])


def test_a_dry_run_shows_every_kind_of_row_and_why_one_fails(tmp_path, capsys):
    rows = [
        {"id": "a", "prompt": "x\x1b[2J"},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": ["one", "two"]}},
        {"state": "sort 2 1", "questions": {"task": {"type": "choice", "criteria": {"sort": None, "add": None}}}},
        {"prompt": "a" * 900},
        {"prompt": "past the limit"},
    ]
    assert run(["batch", "--input", str(write_jsonl(tmp_path / "in.jsonl", rows)), "--dry-run", "--limit", "4"]) == 11
    shown = capsys.readouterr().out
    for part in ("id a: 5 tokens\nx\\x1b[2J\n", "\none\n", "\ntwo\n", "sort 2 1", "row 4 fails: This model's maximum"):
        assert part in shown
    assert "past the limit" not in shown


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_job_goes_on_after_a_limit_and_after_shards_are_added(unbroken, tmp_path, capsys, name):
    rows, expected = read_jsonl(unbroken.input), texts(unbroken.output)
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / "b.jsonl", rows[:6])
    job = folder, (output := tmp_path / name), *SAMPLED, "--ordered"
    for limit in (4, 2):
        assert batch(*job, "--limit", limit) == 0 and texts(output) == expected[:4]
        assert "has 4 of 6 rows" in capsys.readouterr().err
    assert batch(*job) == 0 and texts(output) == expected[:6]
    write_jsonl(folder / "c.jsonl", [row | {"late": 1} for row in rows[6:9]])
    assert batch(*job) == 0 and texts(output) == expected[:9]
    assert "6 of 9 rows are done" in capsys.readouterr().err
    write_jsonl(folder / "a.jsonl", rows[9:10])  # it would renumber the others
    assert batch(*job) == 1 and "the input has changed" in capsys.readouterr().err


def test_a_weather_tables_columns_are_copied_and_set_nothing(tmp_path, capsys):
    weather = {"word": "moon", "temperature": 31, "n": 4, "steps": 9000, "seed": "rye", "mode": "diffusion"}
    input, output = write_jsonl(tmp_path / "in.jsonl", [weather]), tmp_path / "out.jsonl"
    for _ in ("run", "resume"):
        assert batch(input, output, "--chat", "--template", "upper {{ word }}") == 0
    (line,) = by_row(output)
    assert line["text"] == "MOON" and line.items() >= weather.items()
    assert "unless --param-columns names them: 'temperature', 'n'" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_job_keeps_its_setting_columns_and_its_repeated_ids(tmp_path, version):
    input = write_jsonl(tmp_path / "in.jsonl", [{"id": 1, "word": "moon", "max_tokens": 2}] * 2)
    output, record = tmp_path / "out.jsonl", tmp_path / "out.jsonl.job"
    job = input, output, "--chat", "--template", "upper {{ word }}"
    assert batch(*job, "--row-params", "--allow-repeated-ids", "--limit", 1) == 0
    stored = json.loads(record.read_text())
    del stored["settings"]["row_params"]
    record.write_text(json.dumps(stored | {"version": version}))
    assert batch(*job) == 0 and texts(output) == [(1, "MO")] * 2


@pytest.mark.parametrize(("version", "parsed"), [(3, True), (2, False)])
def test_a_tools_column_has_its_calls_parsed_except_in_an_older_job(tmp_path, version, parsed):
    tools = [{"type": "function", "function": {"name": "f"}}]
    input = write_jsonl(tmp_path / "in.jsonl", [{"messages": CHAT}, {"messages": CHAT, "tools": tools}])
    job = input, tmp_path / "out.jsonl", "--model", with_tool_format("qwen", tmp_path / "model"), "--max-tokens", 2
    assert batch(*job, "--limit", 1) == 0
    record = tmp_path / "out.jsonl.job"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": version}))
    assert batch(*job) == 0 and ("tool_calls" in by_row(job[1])[1]) == parsed
