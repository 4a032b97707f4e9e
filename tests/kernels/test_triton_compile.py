"""The Triton kernels compile for each GPU architecture at real model shapes, and fit it."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from bench.gpu.compiler import CompiledKernel
from tests.kernels.triton_compile import CASES, SM_90_ONLY
from unmask.kernels import triton as backend

SHARED_KB = {80: 99, 90: 227, 100: 227, 120: 99}  # sm_80 has 163, but sm_86 and sm_89 take its tiles
BEST_MULTIPLY = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
every_architecture = pytest.mark.parametrize("capability", SHARED_KB)


@cache
def reports(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton_compile", str(capability)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [CompiledKernel(**json.loads(line)) for line in done.stdout.splitlines()]


@every_architecture
def test_every_kernel_compiles_within_shared_memory(capability):
    assert {report.case for report in reports(capability)} >= {c for c in CASES if not c.startswith(SM_90_ONLY)}
    sources = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    assert len({report.kernel for report in reports(capability)}) == sources.count("@triton.jit(")  # the entry points
    assert [report for report in reports(capability) if report.shared > 1024 * SHARED_KB[capability]] == []
    assert [report for report in reports(capability) if report.tensor_memory > 512] == []


@every_architecture
def test_half_precision_multiplies_on_tensor_cores_and_float32_never_does(capability):
    for report in reports(capability):
        if report.kernel in ("_attend", "_matmul"):
            assert bool(report.multiplies) == ("float32" not in report.case), report
        if report.kernel == "_matmul" and report.multiplies:
            assert report.multiplies == [BEST_MULTIPLY[capability]], report


@every_architecture
def test_decoded_nvfp4_never_passes_through_shared_memory(capability):
    """The loads in flight take up to 28 KB. A decoded tile would add 16."""
    (matmul,) = (r for r in reports(capability) if (r.case, r.kernel) == ("linear sdar row", "_matmul"))
    assert matmul.shared < 32 * 1024


def test_nothing_spills_on_sm_90():
    assert [report for report in reports(90) if report.spilled] == []


def test_other_counts_of_rows_and_requests_compile_nothing_new():
    again = [report for report in reports(90) if report.case.startswith("again")]
    compiled = {report.binary for report in reports(90) if report not in again}
    assert again and [report for report in again if report.binary not in compiled] == []
