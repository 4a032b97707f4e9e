"""Inputs at URLs. S3 is a server on loopback, and the clients of the other two are replaced by local folders."""

import gzip
from types import SimpleNamespace

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs

from tests.batch.support import SAMPLED, batch, by_row, read_jsonl, write_jsonl
from tests.batch.test_input_table import put, table_of
from tests.batch.test_same_prompts import prompts


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "gs", "hf"])
def upload(request, tmp_path, monkeypatch):
    """Makes a folder's files appear below a URL, which it returns."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")

        def upload(folder):
            url = f"{s3.bucket}/my data"
            for file in filter(lambda path: path.is_file(), folder.rglob("*")):
                s3.write(f"{url}/{file.relative_to(folder)}", file.read_bytes())
            return url

        return upload

    def stand_in(folder):
        google = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
        monkeypatch.setattr(fs, "FileSystem", SimpleNamespace(from_uri=lambda uri: (google, "")))
        monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: DirFileSystem(str(tmp_path), LocalFileSystem()))
        return f"{request.param}://{folder.relative_to(tmp_path)}"

    return stand_in


@pytest.mark.parametrize("ending", [".parquet", ".arrow", ".csv"])
def test_a_remote_folder_glob_and_file_read_as_local_ones(upload, tmp_path, ending):
    folder = tmp_path / "data"
    for name in ("lang=en/a", "lang=en/b", "lang=fr/a", "_temporary/a", ".cache/a"):
        put(folder / f"{name}{ending}", [{"prompt": name}])
    url = upload(folder)
    assert table_of(f"{url}/").to_pydict() == {
        "prompt": ["lang=en/a", "lang=en/b", "lang=fr/a"],
        "lang": ["en", "en", "fr"],
    }
    assert prompts(f"{url}/**/a{ending}", "{{ lang }}") == ["en", "fr"]
    assert prompts(f"{url}/lang=e?") == ["lang=en/a", "lang=en/b"]
    assert prompts(f"{url}/lang=fr/a{ending}") == ["lang=fr/a"]


@pytest.mark.slow
def test_a_job_that_began_on_local_files_goes_on_from_s3(unbroken, s3, tmp_path):
    data = gzip.compress(write_jsonl(tmp_path / "x", read_jsonl(unbroken.input)[:6]).read_bytes())
    (input := tmp_path / "in.jsonl.gz").write_bytes(data)
    s3.write(f"{s3.bucket}/in.jsonl.gz", data)
    assert batch(input, output := tmp_path / "out.jsonl", *SAMPLED, "--limit", 2) == 0
    assert batch(s3.bucket, output, *SAMPLED) == 0 and by_row(output) == unbroken.lines[:6]


@pytest.mark.parametrize(
    ("url", "denied", "cause"),
    [
        ("BUCKET/none.jsonl", "", "there is no such file"),
        ("BUCKET-none/in.jsonl", "", "there is no such file"),
        ("BUCKET/*.csv", "", "it matches no file"),
        ("BUCKET/in.jsonl", "GET HEAD", "ACCESS_DENIED"),
        ("BUCKET/in.jsonl", "GET", "ACCESS_DENIED"),
        ("s3://key:secret@bucket/in.jsonl", "", "credentials and endpoints in the environment"),
        ("ftp://127.0.0.1/in.jsonl", "", "and not ftp://"),
    ],
)
@pytest.mark.slow
def test_a_wrong_url_or_a_refusal_is_one_message_before_the_model_loads(
    s3, tmp_path, monkeypatch, capsys, url, denied, cause
):
    s3.write(f"{s3.bucket}/in.jsonl", b'{"prompt": "a"}\n' * 20)
    monkeypatch.setattr(s3, "refuses", lambda method, path: method in denied)
    assert batch(url.replace("BUCKET", s3.bucket), tmp_path / "out.jsonl", "--model", tmp_path) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and "secret" not in message and not list(tmp_path.iterdir())
