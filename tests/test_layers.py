"""The import contracts in pyproject.toml hold, and each kind of breach is caught."""

import shutil
import subprocess
import sys


def lint(root):
    code = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    return subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)


def test_imports_keep_to_the_layers(pytestconfig):
    result = lint(pytestconfig.rootpath)
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_upward_import_a_stray_use_of_ray_and_an_unplaced_package_are_each_named(pytestconfig, tmp_path):
    shutil.copy(pytestconfig.rootpath / "pyproject.toml", tmp_path)
    data = shutil.ignore_patterns("*.so", "*.safetensors", "__pycache__")
    package = shutil.copytree(pytestconfig.rootpath / "unmask", tmp_path / "unmask", ignore=data)
    (package / "engine" / "upward.py").write_text("import unmask.entrypoints.llm")
    (package / "server" / "stray.py").write_text("import ray")
    (package / "unplaced").mkdir()
    (package / "unplaced" / "__init__.py").touch()
    result = lint(tmp_path)
    assert result.returncode == 1
    for breach in ("unmask.engine.upward -> unmask.entrypoints.llm", "unmask.server.stray -> ray", "unmask.unplaced"):
        assert breach in result.stdout
