"""The Triton kernels compile for each GPU architecture, fit it, and use it well."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from bench.gpu.compiler import CompiledKernel
from tests.kernels.triton_compile import ROOMY, cases_for
from unmask.kernels import triton as backend

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SHARED_KB = {80: 99, 90: 227, 100: 227, 120: 99}  # sm_80 has 163, but sm_86 and sm_89 take its tiles
BEST_MULTIPLY = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
every_architecture = pytest.mark.parametrize("capability", SHARED_KB)
OLDEST = os.environ.get("OLDEST_TRITON", "")
needs_oldest = pytest.mark.skipif(not OLDEST, reason="OLDEST_TRITON names no folder with that Triton; see .ci/run")


def python(*arguments, triton="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    if triton:
        environment["PYTHONPATH"] = triton
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done


@cache
def compiled(capability, *options, triton=""):
    lines = python("-m", "tests.kernels.triton_compile", str(capability), *options, triton=triton).stdout.splitlines()
    return [CompiledKernel(**json.loads(line)) for line in lines]


def reports(capability):
    """sm_90 gets every case with the oldest Triton, if that is there, and a few with the installed one too."""
    return compiled(capability) + (compiled(90, "--every-case", triton=OLDEST) if capability == 90 else [])


def at_real_shapes(capability):
    """A small model's kernels must compile, fit and be right, but need not be fast."""
    return [report for report in reports(capability) if "small" not in report.case]


def half_precision(reports, *kernels):
    found = [report for report in reports if report.kernel in kernels and "float32" not in report.case]
    assert {report.kernel for report in found} == set(kernels)
    return found


def attention_without_prefetch(reports):
    """Leaves out the H100's tall tile for heads of 512, which has no room for it and was still measured fastest."""
    late = [report for report in half_precision(reports, "_attend") if report.prefetch < 1]
    return [r for r in late if [r.constants[name] for name in ("DIM", "QUERIES", "KEYS")] != ["512", "128", "32"]]


@every_architecture
def test_every_kernel_compiles_within_shared_memory(capability):
    cases = set(cases_for(capability, every_case=capability == 90))
    assert {report.case for report in reports(capability)} == cases
    sources = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    entry_points = set(re.findall(r"\blaunch\(\s*(_\w+),", sources))
    assert {report.kernel for report in reports(capability)} == entry_points
    assert [report for report in reports(capability) if report.shared > 1024 * SHARED_KB[capability]] == []
    assert [report for report in reports(capability) if report.tensor_memory > 512] == []


@every_architecture
def test_half_precision_multiplies_on_tensor_cores_and_float32_never_does(capability):
    for report in half_precision(reports(capability), "_attend", "_matmul"):
        few_queries = report.constants.get("QUERIES") == "16"  # The newer instructions take 64 at the least.
        assert report.multiplies == ["mma.sync" if few_queries else BEST_MULTIPLY[capability]], report
    assert {tuple(report.multiplies) for report in reports(capability) if "float32" in report.case} == {()}


@pytest.mark.parametrize("capability", ROOMY)
def test_heads_of_512_always_use_the_best_tensor_cores(capability):
    wide = [report for report in half_precision(reports(capability), "_attend") if report.constants["DIM"] == "512"]
    assert {tuple(report.multiplies) for report in wide} == {(BEST_MULTIPLY[capability],)}


@every_architecture
def test_attention_loads_its_next_keys_and_values_while_it_multiplies(capability):
    assert attention_without_prefetch(at_real_shapes(capability)) == []


@pytest.mark.parametrize("capability", [*SHARED_KB, 89])
def test_quantized_inputs_are_multiplied_in_their_own_type(capability):
    types = {"int8": r"\.s8\.s8|kind::i8", "fp8": r"\.e4m3\.e4m3|kind::f8f6f4", "nvfp4": r"kind::mxf4nvf4"}
    native = [report for report in reports(capability) if report.case.startswith("native")]
    for report in half_precision(native, "_matmul"):
        (instruction,) = report.instructions
        assert re.search(types[report.constants["FORMAT"].removesuffix("_block")], instruction), report
        assert not report.spilled and report.shared <= 1024 * SHARED_KB.get(capability, 99), report


@every_architecture
def test_decoded_nvfp4_never_passes_through_shared_memory(capability):
    """The loads in flight take up to 28 KB. A decoded tile would add 16."""
    matmuls = [r for r in reports(capability) if (r.case, r.kernel) == ("linear sdar row", "_matmul")]
    assert max(matmul.shared for matmul in matmuls) < 32 * 1024


@pytest.mark.parametrize("capability", ROOMY)
def test_nothing_spills(capability):
    excused = "linear float32 smol" if capability == 100 else None  # It has only two warps there; see `Target.matmul`.
    assert [report for report in at_real_shapes(capability) if report.spilled and report.case != excused] == []


@every_architecture
def test_attention_spills_on_no_chip(capability):
    assert [report for report in half_precision(at_real_shapes(capability), "_attend") if report.spilled] == []


def test_no_register_is_overwritten_under_a_running_wgmma():
    assert [report for report in reports(90) if report.hazards] == []


@needs_oldest
def test_the_oldest_triton_is_the_oldest_allowed():
    allowed = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    assert python("-c", "import triton; print(triton.__version__)", triton=OLDEST).stdout.startswith(allowed)


@needs_oldest
def test_the_scan_finds_the_race_when_its_cure_is_taken_out():
    assert any(report.hazards for report in compiled(90, "linear sdar row", "--no-wgmma-wait", triton=OLDEST))


@pytest.mark.parametrize("triton", ["", pytest.param(OLDEST, marks=needs_oldest)], ids=["installed", "oldest"])
def test_a_start_compiles_on_other_threads_and_a_failure_is_one_message(triton, tmp_path):
    done = python("-m", "tests.kernels.stand_in_gpu", triton=triton, TMPDIR=str(tmp_path))
    seen = json.loads(done.stdout)
    assert "nonsense" not in done.stderr and len(seen["failures"]) == 2
    for message in seen["failures"]:
        assert "could not compile the kernel _unassemblable" in message and "\n" not in message
        assert "nonsense" in Path(re.search(r"is in (\S+\.log)", message)[1]).read_text()
    assert len(list(tmp_path.glob("unmask-compile-*"))) == 2
    assert {thread.rpartition("_")[0] for thread in seen["ahead"]} == {"unmask-compile"}
    assert seen["launched"] == len(seen["ahead"]) > 10 and seen["afterwards"] == []
    assert seen["late"] == ["MainThread"] and seen["launched late"] == 1
