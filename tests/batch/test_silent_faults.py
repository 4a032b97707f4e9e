"""Inputs and events that could lose rows, or send wrong prompts, with no word."""

import pytest

from tests.batch.support import batch, by_row, write_jsonl
from unmask import ParameterError
from unmask.batch.input.template import Template
from unmask.batch.output.packed import Packed


@pytest.mark.parametrize("middle", ['2\tuse "" for empty', "2"])
def test_tsv_rows_between_two_stray_quotes_are_not_merged(tmp_path, capsys, middle):
    (rows := tmp_path / "in.tsv").write_text(f'id\tprompt\n1\t"To be or not\n{middle}\n3\tthe screen is 27"\n')
    assert batch(rows, tmp_path / "out.jsonl")
    assert "--quoting" in capsys.readouterr().err


def test_a_finished_output_that_is_deleted_during_a_rerun_is_not_called_complete(tmp_path, monkeypatch, capsys):
    rows, output = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "upper moon"}]), tmp_path / "out.parquet"
    assert batch(rows, output) == 0
    finish = Packed.finish
    monkeypatch.setattr(Packed, "finish", lambda *a, **k: output.unlink() or finish(*a, **k))
    assert batch(rows, output) == 1 and "deleted while the job ran" in capsys.readouterr().err


@pytest.mark.parametrize("text", ['{{ row["items"] }}', "{{ question }} {{ range }}"])
def test_an_empty_cell_that_is_named_like_a_function_is_not_printed_as_one(text):
    with pytest.raises(ParameterError, match="a value that the row lacks"):
        Template(text).render({"question": "why"})


def test_a_template_keeps_its_last_line_break():
    assert Template("{{ question }}\n").render({"question": "why"}) == "why\n"


def test_a_broken_line_has_no_id_to_repeat(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.jsonl").write_text('{"id": 2, "prompt": "upper moon"}\n{"id": \n')
    write_jsonl(folder / "b.jsonl", [{"id": 9, "prompt": "upper sky"}])
    batch(folder, tmp_path / "out.jsonl")
    assert [line["text"] for line in by_row(tmp_path / "out.jsonl")][::2] == ["MOON", "SKY"]
