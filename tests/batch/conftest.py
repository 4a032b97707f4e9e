from types import SimpleNamespace

import pytest

from tests.batch.support import SAMPLED, batch, by_row, shuffles


@pytest.fixture(scope="package")
def unbroken(tmp_path_factory):
    """A sampled job, and its lines from one engine that was never interrupted."""
    folder = tmp_path_factory.mktemp("unbroken")
    input, output = shuffles(folder / "in.jsonl", 300), folder / "out.jsonl"
    assert batch(input, output, *SAMPLED) == 0
    lines = by_row(output)
    assert [line["id"] for line in lines] == [f"q{i}" for i in range(300)]
    assert len({line["text"] for line in lines}) > 100, "equal prompts should get different draws"
    return SimpleNamespace(input=input, output=output, lines=lines)
