import json

import pytest

from unmask.cli.bench import machine
from unmask.cli.main import run


@pytest.fixture(autouse=True)
def short_ceiling(monkeypatch):
    monkeypatch.setitem(machine.CEILING_SHAPES, "cpu", ((32, 64, 64),))


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs `unmask bench`. Returns its exit status, the JSON that it wrote if any, and what it printed."""

    def command(*arguments):
        output = tmp_path / "results.json"
        output.unlink(missing_ok=True)
        status = run(["bench", "--output", str(output), *map(str, arguments)])
        return status, json.loads(output.read_text()) if output.exists() else None, capsys.readouterr()

    return command
