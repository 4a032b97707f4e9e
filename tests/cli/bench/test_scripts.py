"""The scripts in bench/ still run."""

import os
import re
import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch

from bench import gpu_check
from bench.cpu_kernels import int8_sdar
from bench.engine import figures, host, structured
from bench.gpu import kernels, models, starts
from bench.gpu.tests import TESTS, gpu_tests
from bench.gpu.workloads import WORKLOADS
from bench.gpu_check import Part
from bench.interfaces import __main__ as interfaces
from bench.peers import smollm as peers

pytestmark = pytest.mark.slow


def test_the_gpu_check_runs_its_parts_as_processes(monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--small", "tests", "served"])
    assert gpu_check.main() == 0
    out = capfd.readouterr().out
    assert re.findall(r"^(\S+): ok \(", out, re.MULTILINE) == ["tests", "served"]
    assert re.search(r"\d+ test functions", out) and re.search(r"^\| 2 \| [\d,]+ \|$", out, re.MULTILINE)


@pytest.fixture
def no_cpu_library(monkeypatch):
    monkeypatch.setattr("unmask.kernels.cpu.unavailable", lambda: "it is not built")


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_gpu_workload_runs_on_a_toy(no_cpu_library, capsys, name):
    workload = WORKLOADS[name]
    models.measure(workload.toy())
    out = re.sub(" +", " ", capsys.readouterr().out)
    assert re.findall(r"^\| (\d) \| (\d+) \+ 8 \|", out, re.MULTILINE) == [("1", "8"), ("2", "8"), ("1", "24")]
    assert len(re.findall(r"\dx \|", out)) == 3 * bool(workload.featured) + bool(workload.beside_transformers)
    assert set(workload.beside_transformers) <= set(workload.counts)


def test_the_gpus_kernels_and_starts_are_timed_at_toy_sizes(no_cpu_library, capsys):
    assert kernels.main(small=True) == 0
    starts.main(small=True)
    out = capsys.readouterr().out
    assert "| NVFP4 experts" in out and "| demo | first |" in out and "| gemma-nvfp4 | first |" in out


def test_no_file_of_gpu_tests_imports_the_cpu_library():
    files = [file for file in TESTS.rglob("test_*.py") if gpu_tests(file)]
    assert files and [file.name for file in files if "cpu_support import" in file.read_text()] == []


def test_a_part_that_ignores_the_interrupt_is_killed_with_its_children(monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0.1)
    # Both processes hold the pipe open, so reading it ends only when both are gone.
    stubborn = "import os, signal, time; signal.signal(2, signal.SIG_IGN); os.fork(); time.sleep(30); print('alive')"
    read, write = os.pipe()
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, stdout=write))
    assert gpu_check.run_part(Part(("-c", stubborn), 0.5), small=False) == "FAILED: stopped at its limit of 0.5 s"
    os.close(write)
    with open(read) as output:
        assert output.read() == ""


def test_a_part_that_crashes_or_hangs_leaves_the_others_to_run(capfd):
    parts = {
        "crash": Part(("-c", "import os; os._exit(3)"), 60),
        "hang": Part(("-c", "import time; time.sleep(60)"), 0.3),
        "last": Part(("-c", "print('it ran')"), 60),
    }
    assert gpu_check.run_parts(parts, small=False) == 1
    out = capfd.readouterr().out
    assert all(
        words in out for words in ("crash: FAILED: exit status 3", "hang: FAILED: stopped", "it ran", "last: ok")
    )


def test_every_figure_is_measured_on_a_toy_model(capsys):
    figures.main(["--tiny", "--requests", "2"])
    out = capsys.readouterr().out
    assert len(re.findall(r"\d[x%] +\|$", out, re.MULTILINE)) == 2 + 2 + 3 and "the same token for token" in out


def test_the_host_benchmark_runs_at_toy_sizes(capsys):
    threads = torch.get_num_threads()
    try:
        host.main(["--tiny", "--rounds", "1"])
    finally:
        torch.set_num_threads(threads)
    out = capsys.readouterr().out
    assert len(re.findall(r"\dx +\|$", out, re.MULTILINE)) == 6 and "the same in every mode" in out


def test_the_structured_output_benchmark_runs_at_toy_sizes(capsys, tmp_path):
    (tmp_path / "good.json").write_text('{"enum": [1, "two"]}')
    (tmp_path / "more.jsonl").write_text('{"name": "bad", "schema": {"not": {}}}\n')
    structured.main(["--tiny", "--schemas", str(tmp_path)])
    out = capsys.readouterr().out
    assert "1 of 2 schemas compile" in out and "| sdar | 2 | 0 | 0 | 0 |" in re.sub(" +", " ", out)


def test_the_int8_race_runs_on_a_toy_model(capsys):
    int8_sdar.main(["--tiny", "--rounds", "1"])
    assert re.search(r"int8 is [\d.]+x as fast.*\n.*% of the int8 ceiling", capsys.readouterr().out)


def test_a_feature_is_timed_through_every_interface(capsys):
    threads = torch.get_num_threads()
    try:
        interfaces.main(["^logprobs", "--scale", "0.02"])
    finally:
        torch.set_num_threads(threads)
    assert re.search(r"^\| logprobs( \| [\d.]+ / [\d.]+ / [\d.]+){4} \|$", capsys.readouterr().out, re.MULTILINE)


def test_the_rows_that_count_as_useful():
    # 6 prompt tokens and 6 new: [4, 8) has 2 masks and takes a step, [8, 12) takes two, and 8 rows are stored.
    assert figures.needed_rows(6, 6, 4) == (8 + 3 * 4, 2 + 4 + 2)


def test_a_peer_that_is_not_installed_is_named_and_left_out(capsys, monkeypatch):
    monkeypatch.setitem(peers.NEEDS, "llama.cpp", {"no_such_module": "llama-cpp-python"})
    assert {contender.peer for contender in peers.installed(["llama.cpp", "generate"])} == {None, "generate"}
    assert "llama.cpp is left out: pip install llama-cpp-python" in capsys.readouterr().out


def test_every_script_imports(pytestconfig):
    """Most never run in tests, and they import from each other."""
    root = pytestconfig.rootpath
    for path in sorted([*root.glob("bench/**/*.py"), *root.glob("tests/stress/*.py")]):
        try:
            import_module(".".join(path.relative_to(root).with_suffix("").parts))
        except ModuleNotFoundError as error:
            assert error.name in ("gguf", "llama_cpp", "lm_eval"), path  # peers that are installed by hand
