"""Installed outside the checkout, the package has its kernels and runs the demo."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SOURCES = ["unmask", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path, pytestconfig):
    """A clean copy, with nothing built."""
    copy = tmp_path / "source"
    shutil.copytree(
        pytestconfig.rootpath / "unmask", copy / "unmask", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in SOURCES[1:]:
        shutil.copy(pytestconfig.rootpath / name, copy)
    return copy


def install_and_run(requirement, tmp_path, **environment):
    """Returns the demo's standard error."""
    site = tmp_path / "site"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "--target",
        site,
    ]
    run(*pip, requirement, env=os.environ | environment)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import unmask; print(unmask.__file__)", **outside).stdout.startswith(str(site))
    result = run(site / "bin" / "unmask", "generate", "--device", "cpu", "sort 7 3 9 1", "reverse planet", **outside)
    assert result.stdout == "1 3 7 9\ntenalp\n"
    return result.stderr


def test_from_a_wheel_built_from_the_source_distribution(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert "cpu backend" in install_and_run(wheel, tmp_path)


def test_from_a_git_url_with_no_compiler(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=source)
    assert "Using the slow reference backend" in install_and_run(f"git+{source.as_uri()}", tmp_path, CC="false")
