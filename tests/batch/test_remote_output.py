"""Outputs in remote storage: a real S3 server on loopback, and stand-ins for the other stores."""

import gzip
import io
import json
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs, parquet

from tests.batch.support import SAMPLED, batch, shuffles, write_jsonl
from tests.stress.lost_machines import check_killed_job
from unmask.batch import job
from unmask.batch.output import remote
from unmask.batch.output.packed import Packed

ONE_BY_ONE = (*SAMPLED, "--max-num-seqs", 1)


@pytest.fixture
def input(tmp_path):
    return shuffles(tmp_path / "in.jsonl", 8)


@pytest.fixture
def texts(unbroken):
    return [line["text"] for line in unbroken.lines[:8]]


def texts_in(data, name="out.parquet"):
    if name.endswith(".parquet"):
        return parquet.read_table(io.BytesIO(data))["text"].to_pylist()
    return [json.loads(line)["text"] for line in (gzip.decompress(data) if name.endswith(".gz") else data).splitlines()]


def after_rows(patch, count, event):
    """Calls `event` once, when an output has `count` rows."""
    append, waiting = Packed.append, [event]

    def watched(output, results):
        append(output, results)
        if output.done >= count and waiting:
            waiting.pop()()

    patch.setattr(Packed, "append", watched)


def interrupt():
    raise KeyboardInterrupt


def stopped_after(count, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        after_rows(patch, count, interrupt)
        assert batch(*arguments) == 130


def refuse_writes(s3):
    s3.refuses = lambda method, path: method in ("PUT", "POST")


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.jsonl.gz"])
@pytest.mark.slow
def test_a_stopped_job_resumes_from_the_bucket_alone(s3, input, texts, capsys, name):
    s3.write(f"{s3.bucket}/data/in.jsonl", input.read_bytes())
    command = (f"{s3.bucket}/data", output := f"{s3.bucket}/data/{name}", *ONE_BY_ONE)  # inside its own input
    stopped_after(3, *command)
    stopped_after(5, *command)
    assert batch(*command) == 0 and "resuming: 5 of 8" in capsys.readouterr().err
    assert texts_in(finished := s3.read(output), name) == texts
    assert batch(*command) == 0 and "resuming: 8 of 8" in capsys.readouterr().err
    assert s3.read(output) == finished and s3.files(f"{s3.bucket}/data") == ["in.jsonl", name, f"{name}.job"]


@pytest.mark.parametrize("scheme", ["gs", "hf"])
def test_the_other_stores_resume_too(monkeypatch, tmp_path, input, texts, capsys, scheme):
    memory, asked = MemoryFileSystem(), []

    google = fs.SubTreeFileSystem(str(tmp_path), fs.PyFileSystem(fs.FSSpecHandler(memory)))
    monkeypatch.setattr(fs, "FileSystem", SimpleNamespace(from_uri=lambda uri: asked.append(uri) or (google, "")))
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: asked.append("hub") or memory)
    path = f"datasets/me/{tmp_path.name}/out.parquet"
    stopped_after(3, input, f"{scheme}://{path}", *ONE_BY_ONE)
    assert batch(input, f"{scheme}://{path}", *SAMPLED) == 0 and "resuming: 3 of 8" in capsys.readouterr().err
    assert set(asked) == {"hub" if scheme == "hf" else "gs://datasets?retry_limit_seconds=30"}
    assert texts_in(memory.cat(path if scheme == "hf" else f"{tmp_path}/{path}")) == texts


@pytest.mark.parametrize(
    ("output", "refused", "cause"),
    [
        ("{}/out.parquet", ("PUT", "POST"), "cannot write {}/out.parquet"),
        ("{}/out.parquet", ("HEAD", "GET", "PUT", "POST"), "cannot read {}/out.parquet"),
        ("{}-missing/out.parquet", (), "bucket does not exist"),
        ("{}/out.csv", (), "names no output format"),
        ("{}", (), "must name a file"),
        ("{}/folder", (), "is a folder"),
        ("{}/folder/mine.jsonl", (), "cannot resume {}/folder/mine.jsonl: it is not empty"),
        ("{}/other.jsonl", (), "{}/other.jsonl.partial is in the way"),
        ("ftp://127.0.0.1/out.parquet", (), "takes s3://, gs:// and hf://"),
    ],
)
@pytest.mark.slow
def test_a_bad_place_is_one_message_before_the_model_loads(s3, input, monkeypatch, capsys, output, refused, cause):
    mine = ["folder/mine.jsonl", "other.jsonl.partial/mine"]
    for name in mine:
        s3.write(f"{s3.bucket}/{name}", b"mine")
    monkeypatch.setattr(job, "start_worker", lambda *_: pytest.fail("the model was loaded"))
    s3.refuses = lambda method, path: method in refused
    assert batch(input, output.format(s3.bucket)) == 1
    (message,) = capsys.readouterr().err.splitlines()
    s3.refuses = lambda method, path: False
    assert cause.format(s3.bucket) in message and s3.files(s3.bucket) == mine


@pytest.mark.slow
def test_a_storage_error_stops_the_job_and_the_rows_that_it_calls_saved_are(s3, input, texts, monkeypatch, capsys):
    command = (input, output := f"{s3.bucket}/out.parquet", *ONE_BY_ONE)
    with monkeypatch.context() as patch:
        patch.setitem(remote.PACES, "s3", remote.Pace(every=600, at_most=-1))  # every row is overdue
        after_rows(patch, 3, lambda: refuse_writes(s3))
        assert batch(*command) == 1
    assert f"3 rows are saved in {output}.partial/" in capsys.readouterr().err
    s3.refuses = lambda method, path: False
    assert batch(*command) == 0 and "resuming: 3 of 8" in capsys.readouterr().err
    assert texts_in(s3.read(output)) == texts


@pytest.mark.slow
def test_ctrl_c_does_not_call_rows_saved_that_are_not(s3, input, monkeypatch, capsys):
    after_rows(monkeypatch, 3, lambda: refuse_writes(s3) or interrupt())
    assert batch(input, f"{s3.bucket}/out.parquet", *ONE_BY_ONE) == 1
    assert "0 rows are saved" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failure_to_store_the_finished_file_loses_no_row(s3, input, texts, capsys):
    s3.refuses = lambda method, path: method in ("PUT", "POST") and path.endswith("out.parquet")
    assert batch(input, output := f"{s3.bucket}/out.parquet", *SAMPLED) == 1
    s3.refuses = lambda method, path: False
    assert batch(input, output, *SAMPLED) == 0 and "resuming: 8 of 8" in capsys.readouterr().err
    assert texts_in(s3.read(output)) == texts


@pytest.mark.slow
def test_rows_finish_while_an_upload_hangs_and_then_fails(s3, input, texts, monkeypatch, caplog):
    uploading, answered = threading.Event(), threading.Event()

    def hangs_once(method, path):
        if method not in ("PUT", "POST") or not path.endswith(".jsonl") or uploading.is_set():
            return False
        uploading.set()
        return answered.wait(60)

    s3.refuses = hangs_once
    monkeypatch.setitem(remote.PACES, "s3", remote.Pace(every=0.01, at_most=600))
    after_rows(monkeypatch, 1, lambda: uploading.wait(60))
    after_rows(monkeypatch, 8, answered.set)
    assert batch(input, output := f"{s3.bucket}/out.parquet", *ONE_BY_ONE) == 0
    assert "will be tried again" in caplog.text and texts_in(s3.read(output)) == texts


@pytest.mark.slow
def test_a_row_is_saved_without_waiting_for_another(s3, input, monkeypatch):
    def wait_for_a_part():
        deadline = time.monotonic() + 60
        while not any(name.endswith(".jsonl") for name in s3.files(s3.bucket)):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    monkeypatch.setitem(remote.PACES, "s3", remote.Pace(every=0.01, at_most=600))
    after_rows(monkeypatch, 1, wait_for_a_part)
    assert batch(input, f"{s3.bucket}/out.parquet", *ONE_BY_ONE) == 0


@pytest.mark.slow
def test_a_second_run_takes_over_and_the_first_writes_no_more(s3, input, texts, monkeypatch, capsys):
    command = (input, output := f"{s3.bucket}/out.parquet", *ONE_BY_ONE)
    after_rows(monkeypatch, 2, lambda: stopped_after(5, *command))
    assert batch(*command) == 1 and "another run has taken over" in capsys.readouterr().err
    s3.write(f"{output}.partial/_{'0' * 16}-00000000.jsonl", b"what it was uploading at that moment\n")
    assert batch(*command) == 0 and "resuming: 5 of 8" in capsys.readouterr().err
    assert texts_in(s3.read(output)) == texts


@pytest.mark.parametrize("finished", [False, True], ids=["half done", "finished"])
@pytest.mark.slow
def test_a_retry_that_loses_its_storage_at_any_write_ends_as_an_unbroken_one(s3, tmp_path, finished):
    words = ("planet", "sky", "rocket", "moon")
    input = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"upper {word}"} for word in words])
    first = (input, f"{s3.bucket}/out.parquet", "--chat", "--max-num-seqs", 1, "--max-tokens", 5)
    if finished:
        assert batch(*first) == 0
    else:
        stopped_after(3, *first)
    before = {name: s3.read(f"{s3.bucket}/{name}") for name in s3.files(s3.bucket)}
    for allowed in range(100):
        bucket, writes = s3.new_bucket(), []
        for name, data in before.items():
            s3.write(f"{bucket}/{name}", data)

        def refuses(method, path, allowed=allowed, writes=writes):
            if method not in ("GET", "HEAD") and path not in writes[-1:]:
                writes.append(path)
            return len(writes) > allowed

        retry = (input, f"{bucket}/out.parquet", "--chat", "--max-tokens", 16, "--retry-failed")
        s3.refuses = refuses
        status = batch(*retry)
        s3.refuses = lambda method, path: False
        assert batch(*retry) == 0 and texts_in(s3.read(retry[1])) == [word.upper() for word in words]
        if status == 0:
            break
    assert 4 <= allowed < 99


@pytest.mark.slow
def test_a_job_that_loses_its_machine_again_and_again_gives_the_table_of_an_unbroken_local_one(s3):
    saved = check_killed_job(s3, kills=3, rows=120, seed=0)
    assert 0 < saved[0] < saved[-1]
