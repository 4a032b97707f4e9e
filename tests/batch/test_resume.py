import json
import os
import shutil
import signal
import sys

import pytest

from tests.batch.support import MIXED, SAMPLED, batch, by_row, lines_in, read_jsonl, shuffles, spawn, wait_for_lines
from tests.support import edited_copy
from unmask.batch.output.manifest import model_digest
from unmask.batch.worker import Worker
from unmask.models.loading.folder import BUILT_IN, ModelFolder

SLOW = ("--max-num-seqs", 1)


@pytest.fixture
def partial(unbroken, tmp_path):
    """The output of a job that stopped 20 rows short."""
    output = tmp_path / "out.jsonl"
    output.write_bytes(b"".join(unbroken.output.read_bytes().splitlines(keepends=True)[:280]))
    shutil.copy(f"{unbroken.output}.job", f"{output}.job")
    return output


def test_a_job_that_is_killed_again_and_again_ends_as_an_unbroken_one(mixed, tmp_path):
    output = tmp_path / "out.jsonl"
    for more in (1, 7, 15):
        target = lines_in(output) + more
        process = spawn(mixed.input, output, *MIXED, *SLOW)
        wait_for_lines(process, output, target)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    (mine := tmp_path / "out.jsonl.tmp").write_text("mine")
    assert batch(mixed.input, output, *MIXED, "--ordered") == 0
    assert read_jsonl(output) == mixed.lines and mine.read_text() == "mine"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_second_run_is_locked_out_and_a_signal_stops_the_first_cleanly(unbroken, tmp_path, capsys, stop):
    output = tmp_path / "out.jsonl"
    process = spawn(unbroken.input, output, *SAMPLED, *SLOW)
    wait_for_lines(process, output, 3)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        (alias := tmp_path / "alias.jsonl").symlink_to(output)
        assert batch(unbroken.input, alias, *SAMPLED) == 1
        assert "another run is writing" in capsys.readouterr().err
    finally:
        os.kill(process.pid, stop)
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    log = process.log.read_text()
    assert process.exitcode == 130 and "the same command resumes" in log and "Traceback" not in log
    assert all(line in unbroken.lines for line in read_jsonl(output))


def test_a_full_disk_stops_the_job_with_a_message_and_it_resumes(unbroken, tmp_path):
    output = tmp_path / "out.jsonl"
    process = spawn(unbroken.input, output, *SAMPLED, "--max-num-seqs", 16, file_limit=5000)
    process.join()
    assert process.exitcode == 1 and "Once there is room" in process.log.read_text()
    assert output.stat().st_size == 5000
    assert batch(unbroken.input, output, *SAMPLED) == 0
    assert by_row(output) == unbroken.lines


@pytest.mark.parametrize("tear", [lambda b: b[:-1], lambda b: b[:-40], lambda b: b[:-40] + b"\0" * 500 + b"\n"])
def test_only_the_missing_rows_and_a_torn_last_line_are_done(unbroken, partial, capsys, tear):
    kept = b"".join(partial.read_bytes().splitlines(keepends=True)[:-1])
    partial.write_bytes(tear(partial.read_bytes()))
    assert batch(unbroken.input, partial, *SAMPLED) == 0
    assert "\n21 rows in" in capsys.readouterr().err
    assert partial.read_bytes().startswith(kept) and by_row(partial) == unbroken.lines


def test_a_job_resumes_with_other_speed_options_and_a_moved_model(unbroken, partial, tmp_path):
    model = edited_copy(BUILT_IN / "demo", tmp_path / "moved")
    flags = ("--model", model, "--page-size", 8, "--max-num-seqs", 3, "--no-enable-prefix-caching")
    assert batch(unbroken.input, partial, *SAMPLED, *flags) == 0
    assert by_row(partial) == unbroken.lines


def test_the_job_file_stores_only_given_settings_and_ignores_unknown_keys(unbroken, partial):
    path = partial.with_name("out.jsonl.job")
    stored = json.loads(path.read_text())
    assert stored["version"] == 3
    given = {"chat": True, "input_format": "jsonl", "max_tokens": 16, "seed": 7, "temperature": 1.5}
    assert stored["settings"] == given
    path.write_text(json.dumps(stored | {"added_later": 1}))
    assert batch(unbroken.input, partial, *SAMPLED) == 0


def test_the_output_of_another_job_is_refused_and_left_alone(unbroken, partial, tmp_path, capsys):
    partial.write_bytes(before := partial.read_bytes() + b'{"id": "torn')
    job = partial.with_name("out.jsonl.job")

    def refused(cause, *flags, input=unbroken.input):
        assert batch(input, partial, *SAMPLED, *flags) == 1
        assert cause in capsys.readouterr().err
        assert partial.read_bytes() == before

    tuned = edited_copy(BUILT_IN / "demo", tmp_path / "tuned", tensors=lambda w: w["model.norm.weight"].mul_(2))
    refused("another input", input=shuffles(tmp_path / "other.jsonl", 301))
    refused("another model", "--model", tuned)
    refused("--seed was 7 and is now 8", "--seed", 8)
    refused('--quantization was not given and is now "nvfp4"', "--quantization", "nvfp4")
    job.write_text(job.read_text().replace('"version": 3', '"version": 4'))
    refused("format version 4")
    job.write_text("[]")
    refused("out.jsonl.job is damaged")
    job.unlink()
    refused("there is no out.jsonl.job")


DAMAGE = {
    "zeros": lambda lines: b"\0\0\n",
    "repeated": lambda lines: lines[0],
    "past the end": lambda lines: json.dumps(json.loads(lines[0]) | {"row": 301}).encode() + b"\n",
    "another id": lambda lines: json.dumps(json.loads(lines[0]) | {"row": 300}).encode() + b"\n",
    "no answer": lambda lines: b'{"row": 300}\n',
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_line_inside_the_output_is_named(unbroken, partial, capsys, damage):
    lines = partial.read_bytes().splitlines(keepends=True)[:10]
    partial.write_bytes(before := b"".join([*lines[:4], damage(lines), *lines[4:]]))
    assert batch(unbroken.input, partial, *SAMPLED) == 1
    assert "line 5 of" in capsys.readouterr().err and partial.read_bytes() == before


@pytest.mark.parametrize("note", [b"checked so far\n", b"checked so far", b'{"id": "my note"}\n'])
def test_a_last_line_that_is_not_a_row_is_named_and_kept(unbroken, partial, capsys, note):
    partial.write_bytes(before := partial.read_bytes() + note)
    assert batch(unbroken.input, partial, *SAMPLED) == 1
    assert "line 281 of" in capsys.readouterr().err and partial.read_bytes() == before


def test_deleting_the_output_starts_over(partial, tmp_path):
    partial.unlink()
    assert batch(shuffles(tmp_path / "other.jsonl", 2), partial) == 0
    assert lines_in(partial) == 2


@pytest.mark.parametrize("name", ["out.jsonl", "link.jsonl", "out.jsonl.job", "out.jsonl.partial"])
def test_the_input_is_never_overwritten(tmp_path, capsys, name):
    input, output = shuffles(tmp_path / name, 2), tmp_path / "out.jsonl"
    if name == "link.jsonl":
        output.hardlink_to(input)
    before = input.read_bytes()
    assert batch(input, output, "--input-format", "jsonl") == 1
    assert "would overwrite the input" in capsys.readouterr().err and input.read_bytes() == before


def test_an_input_that_changes_during_the_run_stops_it(tmp_path, capsys, monkeypatch):
    input, step = shuffles(tmp_path / "in.jsonl", 20), Worker.step
    monkeypatch.setattr(Worker, "step", lambda worker: shuffles(input, 21) and step(worker))
    assert batch(input, tmp_path / "out.jsonl", *SLOW) == 1
    assert "it changed while the job ran" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["part-1.safetensors", "processor_config.json"])
def test_a_model_is_known_by_shards_of_any_name_and_by_how_it_reads_images(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "part-1.safetensors"}}')
    digests = set()
    for content in ("before", "after"):
        (tmp_path / name).write_text(content)
        digests.add(model_digest(ModelFolder("mine", tmp_path)))
    assert len(digests) == 2


BASE = "from unmask.mixins import SamplerMixin\n\nclass Base(SamplerMixin):\n    floor = 2\n"
MIXIN = "from base_of_mine import Base\n\nclass Mine(Base):\n    cap = 2\n"


@pytest.mark.parametrize("edited", ["mine.py", "base_of_mine.py"])
@pytest.mark.parametrize("named", ["{}/mine.py:Mine", "mine:Mine"])
def test_a_job_does_not_resume_once_a_mixins_code_has_changed(tmp_path, monkeypatch, capsys, edited, named):
    def run_from(name, old="", new=""):
        (folder := tmp_path / name).mkdir()
        for file, text in (("base_of_mine.py", BASE), ("mine.py", MIXIN)):
            (folder / file).write_text(text.replace(old, new) if file == edited else text)
        monkeypatch.syspath_prepend(folder)
        try:
            return batch(input, tmp_path / "out.jsonl", "--sampler-mixins", named.format(folder))
        finally:
            for module in ("mine", "base_of_mine"):
                sys.modules.pop(module, None)

    input = shuffles(tmp_path / "in.jsonl", 1)
    assert run_from("first") == run_from("moved to windows", "\n", "\r\n") == 0
    assert run_from("edited", "2", "3") == 1 and "the code of Mine has changed" in capsys.readouterr().err
