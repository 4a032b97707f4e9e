from types import SimpleNamespace

import pytest

from bench.batch.common import write_shards
from tests.batch.s3 import s3_server
from tests.batch.support import MIXED, SAMPLED, batch, by_row, shuffles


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


@pytest.fixture(scope="package")
def mixed(tmp_path_factory):
    """The same for shards whose rows mix schemas, penalties and approximate caches."""
    folder = tmp_path_factory.mktemp("mixed")
    input, output = write_shards(folder / "in", ["shuffle planet"] * 120, 3, mixed=True), folder / "out.jsonl"
    assert batch(input, output, *MIXED) == 0
    lines = by_row(output)
    assert [line["id"] for line in lines] == [f"q{i}" for i in range(120)]
    shaped = [line for line in lines if (line["row"] - 1) % 6 >= 3]
    assert all(line["text"].startswith("[") for line in shaped) and len({line["text"] for line in lines}) > 60
    return SimpleNamespace(input=input, lines=lines)


@pytest.fixture(scope="module")
def s3_running():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_running):
    """An S3 server on loopback. Its `bucket` is the URL of an empty bucket."""
    s3_running.refuses = lambda method, path: False
    s3_running.bucket = s3_running.new_bucket()
    return s3_running
