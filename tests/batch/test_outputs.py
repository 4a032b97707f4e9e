"""Each output format has each row exactly once, and a file that is not the job's is left alone."""

import errno
import os
from pathlib import Path

import pytest
from pyarrow import parquet

from tests.batch.support import (
    MIXED,
    SAMPLED,
    batch,
    by_row,
    read_jsonl,
    shuffles,
    spawn,
    stored,
    wait_for_lines,
    write_jsonl,
)
from unmask.batch.output.jsonl import Output
from unmask.batch.worker import Worker


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_a_killed_job_ends_with_the_parquet_of_an_unbroken_one(mixed, tmp_path):
    output = tmp_path / "out.parquet"
    process = spawn(mixed.input, output, *MIXED, "--max-num-seqs", 1)
    wait_for_lines(process, tmp_path / "out.parquet.partial", 5)
    process.kill()
    process.join()
    assert not output.exists()
    assert batch(mixed.input, output, *MIXED) == 0
    assert names(tmp_path) == ["out.log", "out.parquet", "out.parquet.job"]
    for row, line in zip(stored(output), mixed.lines, strict=True):
        assert all(row[name] == line[name] for name in ("row", "id", "text", "finish_reason"))


def test_ids_of_any_kind_reach_parquet(tmp_path):
    input = write_jsonl(tmp_path / "in.jsonl", [{"id": id, "prompt": ""} for id in (7, "\ud800", [1, None])])
    assert batch(input, output := tmp_path / "out.parquet") == batch(input, output, "--retry-failed") == 13
    assert [row["id"] for row in stored(output)] == ["7", "\\ud800", "[1, null]"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.jsonl.zst"])
def test_only_failed_rows_run_again_under_a_new_limit(tmp_path, capsys, name):
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in ("a" * 40, "upper moon", "")])
    job = (input, output := tmp_path / name, "--max-tokens", 4)
    assert batch(*job, "--max-model-len", 32) == 12
    before = stored(output)
    assert batch(*job) == 1 and "only --retry-failed allows" in capsys.readouterr().err
    assert batch(*job, "--retry-failed", "--seed", 1) == 1 and stored(output) == before
    assert batch(*job, "--retry-failed") == 11 and "\n2 rows in" in capsys.readouterr().err
    assert stored(output)[1:] == before[1:] and stored(output)[0]["error"] is None
    written = output.stat().st_mtime_ns
    assert batch(*job) == 11 and output.stat().st_mtime_ns == written
    assert names(tmp_path) == ["in.jsonl", name, f"{name}.job"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_retry_that_dies_at_any_rename_or_unlink_loses_nothing(tmp_path, monkeypatch, name):
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in ("a" * 40, "upper moon")])
    job = (input, output := tmp_path / name, "--max-tokens", 4)
    assert batch(*job, "--max-model-len", 32) == 11
    states = []  # what a kill would leave, before each step that changes a name

    def watched(step):
        return lambda *given, **more: (
            states.append({p: p.read_bytes() for p in tmp_path.iterdir()}) or step(*given, **more)
        )

    with monkeypatch.context() as patch:
        for step in ("replace", "unlink"):
            patch.setattr(Path, step, watched(getattr(Path, step)))
        assert batch(*job, "--retry-failed", "--ordered") == 0
    expected, distinct = output.read_bytes(), [s for n, s in enumerate(states) if s not in states[:n]]
    assert len(distinct) > 4
    for state in distinct:
        for path in tmp_path.iterdir():
            path.unlink()
        for path, data in state.items():
            path.write_bytes(data)
        assert batch(*job, "--retry-failed", "--ordered") == 0 and output.read_bytes() == expected


def saved_by_renaming(path):
    path.with_name("new").write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[1:]))
    path.with_name("new").replace(path)


EDITS = {
    "renamed over": saved_by_renaming,
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "same size": lambda path: path.write_bytes(b"".join(reversed(path.read_bytes().splitlines(keepends=True)))),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_output_that_is_edited_during_the_run_stops_it(unbroken, tmp_path, monkeypatch, capsys, edit):
    input, output, append = shuffles(tmp_path / "in.jsonl", 8), tmp_path / "out.jsonl", Output.append
    with monkeypatch.context() as patch:
        patch.setattr(Output, "append", lambda self, rows: append(self, rows) or (self.done == 4 and edit(output)))
        assert batch(input, output, *SAMPLED, "--max-num-seqs", 1, "--ordered") == 1
    assert "was edited, replaced or deleted while the job ran" in capsys.readouterr().err
    assert batch(input, output, *SAMPLED, "--ordered") == 0 and read_jsonl(output) == unbroken.lines[:8]


@pytest.mark.parametrize("name", ["out.parquet", "out.parquet.job", "out.parquet.partial"])
def test_a_users_file_under_one_of_the_jobs_names_is_left_alone(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert batch(shuffles(tmp_path / "in.jsonl", 1), tmp_path / "out.parquet") == 1
    assert name in capsys.readouterr().err
    assert names(tmp_path) == ["in.jsonl", name] and (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "out.jsonl.gz"])
def test_another_jobs_output_with_the_same_ids_is_refused(tmp_path, capsys, name):
    input, ours, theirs = shuffles(tmp_path / "in.jsonl", 3), tmp_path / name, tmp_path / f"other-{name}"
    assert batch(input, ours, *SAMPLED) == batch(input, theirs, *SAMPLED, "--seed", 8) == 0
    ours.write_bytes(theirs.read_bytes())
    assert batch(input, ours, *SAMPLED) == 1 and "another job's" in capsys.readouterr().err
    assert ours.read_bytes() == theirs.read_bytes() and not list(tmp_path.glob("*.partial"))


def test_a_job_that_has_answered_nothing_takes_no_answers_for_its_own(unbroken, tmp_path, capsys):
    job = write_jsonl(tmp_path / "in.jsonl", [{"id": "q0", "prompt": ""}]), tmp_path / "out.jsonl"
    assert batch(*job) == 11
    write_jsonl(job[1], unbroken.lines[:1])
    assert batch(*job) == 1 and "not the answer that this job wrote" in capsys.readouterr().err


def test_a_job_knows_its_own_lines_when_they_are_redone_or_saved_another_way(tmp_path):
    job = shuffles(tmp_path / "in.jsonl", 8), tmp_path / "out.jsonl", "--temperature", 5, "--max-tokens", 8
    assert batch(*job) == 0
    before = by_row(job[1])
    write_jsonl(job[1], [{"checked": True} | dict(sorted(line.items())) for line in before[:2]])
    assert batch(*job) == 0 and by_row(job[1])[2:] != before[2:]
    assert batch(*job) == 0


def test_a_file_that_appears_during_the_run_is_left_alone(tmp_path, monkeypatch):
    input, output, step = shuffles(tmp_path / "in.jsonl", 2), tmp_path / "out.jsonl.gz", Worker.step
    monkeypatch.setattr(Worker, "step", lambda worker: output.write_text("mine") and step(worker))
    for _ in range(2):
        assert batch(input, output) == 1 and output.read_text() == "mine"
    output.unlink()
    assert batch(input, output) == 0 and len(stored(output)) == 2


def test_a_parquet_output_that_was_edited_is_not_written_again(tmp_path, capsys):
    job = write_jsonl(tmp_path / "in.jsonl", [{"prompt": ""}]), tmp_path / "out.parquet"
    assert batch(*job) == 11
    parquet.write_table(parquet.read_table(job[1]).append_column("mine", [[1]]), job[1])
    assert batch(*job, "--retry-failed") == 1 and "it has been edited" in capsys.readouterr().err
    assert "mine" in parquet.read_schema(job[1]).names


def test_a_read_only_folder_is_named(tmp_path, monkeypatch, capsys):
    def denied(path, *_, **__):  # since root may write anywhere
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(Path, "touch", denied)
    assert batch(shuffles(tmp_path / "in.jsonl", 1), tmp_path / "out.jsonl") == 1
    assert f"Permission denied. Once you can write to it and to the folder {tmp_path}" in capsys.readouterr().err
