"""Inputs for jobs, and ways to run the command."""

import gzip
import json
import multiprocessing
import os
import resource
import sys
import time

import pyarrow
from pyarrow import parquet

from tests.support import DATA
from unmask.cli.main import run

# Each run is forked from a process that has the imports, which take seconds.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["unmask.batch.worker", "unmask.batch.job", "torch._dynamo", "transformers.tokenization_utils_tokenizers", "ray"]
)

SAMPLED = ("--chat", "--seed", "7", "--temperature", "1.5", "--max-tokens", "16")
MIXED = (*SAMPLED, "--model", DATA / "llada", "--block-size", 8, "--steps", 4)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def by_row(path):
    """An output's lines in input order, repeats included."""
    return sorted(read_jsonl(path), key=lambda line: line["row"])


def stored(path):
    """The rows of an output of any format, in input order."""
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return by_row(path)
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else pyarrow.input_stream(path).read()
    return list(map(json.loads, data.splitlines()))


def shuffles(path, count):
    """Rows whose answers depend on their draws."""
    words = ("planet", "rocket", "sea", "journey", "lemon")
    return write_jsonl(path, [{"id": f"q{i}", "prompt": f"shuffle {words[i % 5]}"} for i in range(count)])


def arguments(input, output, *flags):
    return ["batch", "--input", str(input), "--output", str(output), "--device", "cpu", *map(str, flags)]


def batch(input, output, *flags):
    return run(arguments(input, output, *flags))


def spawn(input, output, *flags, file_limit=None):
    """The command in a process of its own. Its standard error goes to `process.log`."""
    log = output.with_suffix(".log")
    process = FORKS.Process(target=_child, args=(arguments(input, output, *flags), log, file_limit), daemon=True)
    process.start()
    process.log = log
    return process


def _child(argv, log, file_limit):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.exit(run(argv))


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(process, path, count):
    deadline = time.monotonic() + 300
    while lines_in(path) < count:
        assert process.is_alive() and time.monotonic() < deadline, process.log.read_text()
        time.sleep(0.002)
