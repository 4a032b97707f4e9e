"""A resumed job is decoded as it began, wherever its model has moved and whichever release began it."""

import json

import pytest

from tests.batch.support import batch, by_row, read_jsonl, shuffles, write_jsonl
from tests.support import DATA, edited_copy
from unmask.kernels.reference import ReferenceKernels

FLAGS = ("--max-tokens", 12, "--temperature", 0, "--num-pages", 32)


def halved(output):
    """Leaves the first row of a finished job, and returns all of them."""
    whole = by_row(output)
    write_jsonl(output, read_jsonl(output)[:1])
    return whole


def forget_decoding(output, version, option):
    """Makes the job's record that of an earlier release, whose default was the value that `option` was given."""
    record = output.with_suffix(".jsonl.job")
    stored = json.loads(record.read_text()) | {"version": version}
    del stored["decoding"], stored["settings"][option]
    record.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("family", "before", "after", "recorded"),
    [("a2d_bd3lm", "mdlm", "bd3lm", {"variant": "mdlm"}), ("sdar", "sdar-b32", "sdar", {"block_size": 32})],
)
def test_a_model_that_moved_to_a_name_with_another_decoding(tmp_path, family, before, after, recorded):
    input, output, model = shuffles(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl", tmp_path / before
    assert batch(input, output, *FLAGS, "--model", edited_copy(DATA / family, model)) == 0
    whole, model = halved(output), model.rename(tmp_path / after)
    assert batch(input, output, *FLAGS, "--model", model) == 0 and by_row(output) == whole
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["decoding"] == recorded
    assert batch(input, tmp_path / "new.jsonl", *FLAGS, "--model", model) == 0
    assert by_row(tmp_path / "new.jsonl") != whole


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("family", "name", "config", "as_then"),
    [
        ("a2d_bd3lm", "checkpoint-500", {}, {"variant": "bd3lm"}),
        ("a2d_bd3lm", "mdlm/checkpoint-500", {}, {"variant": "mdlm"}),
        ("sdar", "model", {"block_size": 32}, {"block_size": 4}),
    ],
)
def test_a_job_that_recorded_no_decoding_goes_on_with_no_new_option(tmp_path, version, family, name, config, as_then):
    input, output = shuffles(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    flags = (*FLAGS, "--model", edited_copy(DATA / family, tmp_path / name, config))
    ((option, value),) = as_then.items()
    assert batch(input, output, *flags, f"--{option.replace('_', '-')}", value) == 0
    forget_decoding(output, version, option)
    whole = halved(output)
    assert batch(input, output, *flags) == 0 and by_row(output) == whole


def test_a_job_that_took_idlm_for_sdar_does_not_go_on_in_another_decoding(tmp_path, capsys):
    input, output = shuffles(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    flags = (*FLAGS, "--model", edited_copy(DATA / "sdar", tmp_path / "model", {"use_regular_causal": True}))
    assert batch(input, output, *flags, "--block-size", 4) == 0
    forget_decoding(output, 2, "block_size")
    halved(output)
    assert batch(input, output, *flags) == 1 and len(read_jsonl(output)) == 1
    assert "decoded I-DLM wrongly" in capsys.readouterr().err


def test_a_tiny_a2d_job_that_began_with_thinking_undefined_goes_on_so(tmp_path):
    input, output = shuffles(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    template = "{{ messages[0].content }}{{ ' off' if enable_thinking is defined and not enable_thinking }}"
    flags = (*FLAGS, "--model", DATA / "a2d_bd3lm", "--chat", "--chat-template", template)
    assert batch(input, output, *flags, "--thinking") == 0
    forget_decoding(output, 2, "thinking")
    whole = halved(output)
    assert batch(input, output, *flags) == 0 and by_row(output) == whole


@pytest.mark.parametrize("multiplies_fp8", [True, False])
def test_fp8_activations_may_be_turned_off_only_on_a_device_without_them(tmp_path, monkeypatch, capsys, multiplies_fp8):
    input, output = shuffles(tmp_path / "in.jsonl", 2), tmp_path / "out.jsonl"
    job = (input, output, "--max-tokens", 2, "--num-pages", 32, "--quantization", "fp8", "--backend", "reference")
    monkeypatch.setattr(ReferenceKernels, "multiplies_fp8", True)
    assert batch(*job) == 0
    halved(output)
    monkeypatch.setattr(ReferenceKernels, "multiplies_fp8", multiplies_fp8)
    assert batch(*job, "--no-quantize-activations") == (1 if multiplies_fp8 else 0)
    assert len(by_row(output)) == (1 if multiplies_fp8 else 2)
    assert ("--quantize-activations was true and is now false" in capsys.readouterr().err) == multiplies_fp8
