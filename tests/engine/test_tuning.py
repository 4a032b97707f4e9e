"""`unmask tune` stores the fastest sound tiles, later starts use them, and a bad table changes nothing."""

import json
import logging

import pytest
import torch
from triton.runtime.errors import OutOfResources

from unmask import LLM, EngineConfig
from unmask.cli.main import run
from unmask.engine.worker import tuning
from unmask.kernels.triton import matmul, tables
from unmask.kernels.triton.candidates import candidates
from unmask.kernels.triton.tables import Entry, Problem, Tile, read_tuned, shipped_table, write_tuned
from unmask.kernels.triton.tiles import Target, target_of

OPTIONS = {"backend": "triton", "dtype": "bfloat16", "quantization": "int8"}
TOO_LARGE, WRONG, GOOD, SLOW = (Tile(16, 512, stages=stages, fill=0) for stages in (6, 5, 4, 2))
ENTRY = Entry(("linear",), ("int8",), "half", (1, 16), GOOD)


@pytest.fixture(autouse=True)
def chip(monkeypatch, tmp_path, device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return target_of(device).name


@pytest.fixture
def used(monkeypatch):
    """The tiles of the products that have run. Of those above, one does not fit, one is wrong and one is slow."""
    tiles, multiply = [], matmul.multiply

    def faulty(launch, x, weight, out, tile, **options):
        tiles.append(tile)
        if tile == TOO_LARGE:
            raise OutOfResources(300_000, 232_448, "shared memory")
        multiply(launch, x, weight, out, tile, **options)
        if tile == WRONG:
            out.neg_()

    def seconds_of(work, device):
        work()
        return {TOO_LARGE: 1, WRONG: 2, GOOD: 3, SLOW: 9}.get(tiles[-1], 5)

    monkeypatch.setattr(matmul, "multiply", faulty)
    monkeypatch.setattr(tuning, "seconds_of", seconds_of)
    monkeypatch.setattr(tuning, "candidates", lambda p: [TOO_LARGE, WRONG, GOOD, SLOW] * (p.operation == "gated"))
    return tiles


@pytest.mark.slow
def test_later_starts_use_the_fastest_tile_that_fits_and_is_right(used, chip, capsys):
    other = Entry(("gated",), ("int8",), "half", (1, 2), SLOW, shape=(64, 64))
    write_tuned(chip, [other])
    flags = [f"--{name}={value}" for name, value in OPTIONS.items()]
    assert run(["tune", *flags, "--max-num-batched-tokens=4", "--max-num-seqs=1"]) == 0
    printed = capsys.readouterr()
    assert "passed over 1 tiles that disagree" in printed.out and "3 of 3 cases" in printed.err
    *found, kept = read_tuned(chip)
    assert [(entry.rows, entry.tile) for entry in found] == [((3, 4), GOOD), ((2, 2), GOOD), ((1, 1), GOOD)]
    assert kept == other
    used.clear()
    LLM(**OPTIONS, max_num_batched_tokens=4, max_num_seqs=1, num_pages=4)
    assert GOOD in used


@pytest.mark.slow
def test_without_a_faster_tile_an_earlier_one_is_dropped(used, chip, monkeypatch):
    config = EngineConfig(**OPTIONS, max_num_batched_tokens=1, max_num_seqs=1)
    tuning.tune(config)
    assert read_tuned(chip)
    monkeypatch.setattr(tuning, "candidates", lambda problem: [SLOW] * (problem.operation == "gated"))
    tuning.tune(config)
    assert read_tuned(chip) == ()


def test_another_backend_is_refused(capsys):
    assert run(["tune", "--backend=reference"]) == 1
    assert "only the triton backend has tiles" in capsys.readouterr().err


DAMAGE = {
    "cut short": (lambda text: text[:-30], "damaged"),
    "empty": (lambda text: "", "damaged"),
    "a list": (lambda text: "[]", "damaged"),
    "endless nesting": (lambda text: "[" * 100_000, "damaged"),
    "another tile": (lambda text: text.replace("512", "4096"), "damaged"),
    "no number": (lambda text: text.replace("512", '"wide"'), "damaged"),
    "a later format": (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2"),
    "another compiler": (lambda text: json.dumps(json.loads(text) | {"triton": "3.1.0"}), "triton '3.1.0'"),
    "other kernels": (lambda text: json.dumps(json.loads(text) | {"kernels": "0"}), "kernels '0'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_stale_or_damaged_table_is_ignored_with_one_message(damage, chip, device, caplog):
    change, reason = DAMAGE[damage]
    path = write_tuned(chip, [ENTRY])
    assert target_of(device).tuned == (ENTRY,)
    path.write_text(change(path.read_text()))
    with caplog.at_level(logging.WARNING, tables.__name__):
        assert target_of(device).tuned == target_of(device).tuned == ()
    (message,) = caplog.messages
    assert reason in message and str(path) in message and "unmask tune" in message


def test_a_tuned_tile_goes_before_a_shipped_one_and_other_chips_get_the_rules():
    problem = Problem("linear", "int8", "half", (4096, 4096), 8)
    assert Target(90, 132, tuned=(ENTRY,)).measured(problem) == GOOD
    assert Target(90, 132).measured(problem) not in (None, GOOD)
    assert Target(100, 148).measured(problem) is None


def test_tuning_tries_the_shapes_of_the_tiles_that_ship():
    """So on another chip it can find what was best on the H100."""
    for entry in shipped_table(90):
        rows = 2 ** ((entry.rows[1] or 4096).bit_length() - 1)  # It measures at powers of two.
        problem = Problem(entry.operations[0], entry.stored[0], entry.inputs, entry.shape, rows)
        tried = {(tile.rows, tile.columns, tile.warps, tile.stages) for tile in candidates(problem)}
        assert (entry.tile.rows, entry.tile.columns, entry.tile.warps, entry.tile.stages) in tried, entry


def test_the_timer_runs_the_work(device):
    total = torch.zeros(1, device=device)
    assert tuning.seconds_of(lambda: total.add_(1), device) > 0 and total.item() >= 1
