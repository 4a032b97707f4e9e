"""A job that an earlier release began resumes, however many options have been added since."""

import json
import shutil
from dataclasses import dataclass

import pytest
from pyarrow import parquet

from tests.batch.support import SAMPLED, batch, by_row, read_jsonl, stored, write_jsonl
from tests.support import DATA
from unmask import EngineConfig
from unmask.batch.input.files import Shard, digest
from unmask.batch.options import InputOptions, RowOptions
from unmask.batch.output.manifest import answer_settings
from unmask.config.options import option

RELEASED = DATA / "released"
SHARDS = [Shard(RELEASED / "in.jsonl", "in.jsonl", "jsonl", InputOptions())]
PROCESSOR = """
from unmask.logits_processors import LogitsProcessor

class Repeat(LogitsProcessor):
    def start(self, request):
        return request.tokens[len("sort 7") - 1]

    def process(self, token, logits, positions):
        logits[:, token] += 1000
"""


@pytest.fixture
def output(tmp_path):
    """The released output, less its last two rows."""
    shutil.copy(RELEASED / "out.jsonl.job", tmp_path)
    return write_jsonl(tmp_path / "out.jsonl", read_jsonl(RELEASED / "out.jsonl")[:2])


@pytest.fixture
def resume(output, pytestconfig):
    mixin = ("--sampler-mixins", f"{pytestconfig.rootpath}/examples/cap_per_step.py:CapPerStep")
    given = (*SAMPLED, *mixin, "--extra-args", '{"cap": 2}', "--stop", "zz", "--max-model-len", 256)
    return lambda *flags: batch(RELEASED / "in.jsonl", output, *given, *flags)


@pytest.fixture
def processor(tmp_path):
    (tmp_path / "mine.py").write_text(PROCESSOR)
    return "--logits-processors", f"{tmp_path}/mine.py:Repeat"


def test_it_ends_as_the_released_version_ended_it(output, resume):
    assert resume() == 0
    assert by_row(output) == by_row(RELEASED / "out.jsonl")


@pytest.mark.parametrize("name", ["out.parquet", "out.txt"])
def test_it_goes_on_as_json_lines_under_any_name_and_reads_a_tsvs_quotes_as_before(tmp_path, name):
    (input := tmp_path / "in.tsv").write_text('id\tprompt\nq0\ta\nq1\t"reverse planet"\n')
    record = json.loads((RELEASED / "out.jsonl.job").read_text())
    record |= {"input": digest(input), "settings": {"input_format": "csv", "chat": True}}
    (tmp_path / f"{name}.job").write_text(json.dumps(record))
    first = read_jsonl(RELEASED / "out.jsonl")[0]
    assert batch(input, write_jsonl(tmp_path / name, [first]), "--chat") == 0
    assert [line["text"] for line in read_jsonl(tmp_path / name)] == [first["text"], "tenalp"]


@pytest.mark.parametrize("rows_file", ["out.jsonl", "out.parquet.partial"])
def test_a_job_of_version_2_resumes_a_tsv_that_a_new_job_refuses(tmp_path, capsys, rows_file):
    (input := tmp_path / "in.tsv").write_text('id\tprompt\nq0\treverse planet\nq1\t"upper a, b"\n')
    output, whole = tmp_path / rows_file.removesuffix(".partial"), tmp_path / "whole.jsonl"
    assert batch(input, output, "--chat") == 1 and "--quoting" in capsys.readouterr().err
    assert batch(input, whole, "--chat", "--quoting") == 0
    record = json.loads((tmp_path / "whole.jsonl.job").read_text()) | {"version": 2}
    del record["decoding"]
    (tmp_path / f"{output.name}.job").write_text(json.dumps(record))
    write_jsonl(tmp_path / rows_file, by_row(whole)[:1])
    assert batch(input, output, "--chat") == 0
    lines = by_row(output) if output.suffix == ".jsonl" else parquet.read_table(output).to_pylist()
    assert [line["text"] for line in lines] == [line["text"] for line in by_row(whole)]


@pytest.fixture
def second(tmp_path):
    """Runs the command with which the second release wrote its files, on copies of them."""
    shutil.copytree(RELEASED / "f32df6c", tmp_path, dirs_exist_ok=True)
    return lambda name, *flags: batch(tmp_path / "in.jsonl", tmp_path / name, *SAMPLED, "--max-tokens", 5, *flags)


@pytest.mark.parametrize("name", ["half.jsonl", "half.jsonl.gz", "half.parquet"])
def test_a_half_done_job_of_the_second_release_ends_as_that_release_ended_it(second, tmp_path, capsys, name):
    assert second(name) == 11 and "resuming: 3 of 6" in capsys.readouterr().err
    whole, lines = parquet.read_table(tmp_path / "whole.parquet"), stored(tmp_path / name)
    if name == "half.parquet":
        assert parquet.read_schema(tmp_path / name).equals(whole.schema, check_metadata=True)
        assert lines[1]["finish_reason"] == "length"  # a /v1/responses line
        lines = [json.loads(line["output"]) for line in lines]
    expected = list(map(json.loads, whole["output"].to_pylist()))
    for line in (lines[1], expected[1]):
        del line["response"]["body"]["created_at"]
    assert lines == expected


def test_a_finished_table_of_format_1_is_left_as_it_is_and_retried_in_that_format(second, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert second("whole.parquet") == 11 and {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert second("whole.parquet", "--retry-failed", "--max-tokens", 32) == 11
    table = parquet.read_table(tmp_path / "whole.parquet")
    assert table.schema.metadata[b"unmask.format_version"] == b"1" and table["id"][0].as_py() == "10"
    assert [table["text"][row].as_py() for row in (0, 1, 5)] == ["SKY", "yenruoj", "tenalp"]


def test_an_edited_table_of_format_1_is_not_written_again(second, tmp_path, capsys):
    table = parquet.read_table(output := tmp_path / "whole.parquet")
    parquet.write_table(table.set_column(2, "text", [["mine"] * 6]), output)
    assert second("whole.parquet", "--retry-failed") == 1 and "it has been edited" in capsys.readouterr().err


def test_a_changed_setting_is_noticed_whether_it_is_old_or_new(resume, processor, capsys):
    assert resume("--max-model-len", 128, *processor) == 1
    changes = '--logits-processors was not given and is now ["Repeat"]; --max-model-len was 256 and is now 128'
    assert changes in capsys.readouterr().err


def test_a_job_with_a_logits_processor_uses_it_and_resumes_only_with_it(tmp_path, processor, capsys):
    job = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "sort 7"}]), tmp_path / "new.jsonl", "--max-tokens", 3
    assert batch(*job, *processor) == 0 and by_row(job[1])[0]["text"] == "777"
    assert batch(*job, *processor) == 0
    assert batch(*job) == 1 and '--logits-processors was ["Repeat"]' in capsys.readouterr().err


def test_an_engine_option_that_is_added_later_counts_once_it_is_given():
    @dataclass(frozen=True, kw_only=True)
    class Later(EngineConfig):
        added: str = option("auto", "")

    today = answer_settings(EngineConfig(), RowOptions(), SHARDS)
    assert answer_settings(Later(), RowOptions(), SHARDS) == today
    assert answer_settings(Later(added="on"), RowOptions(), SHARDS) == today | {"added": "on"}


def test_a_line_that_copied_a_column_which_is_now_a_setting_is_named(output, resume, capsys):
    first, second = read_jsonl(output)
    before = write_jsonl(output, [first | {"top_k": None}, second | {"top_k": 5}]).read_bytes()
    assert resume() == 1 and output.read_bytes() == before
    assert f"line 2 of {output} and only copied the column 'top_k'" in capsys.readouterr().err
