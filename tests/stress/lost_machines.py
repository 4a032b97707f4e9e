"""Kills a job from and to S3 at random moments, deleting its local files each time, as the loss of a machine would.

python -m tests.stress.lost_machines [--kills 10] [--rows 1000]

It checks that the job ends with the table of an unbroken local run. The S3 server is moto's, on loopback.
"""

import argparse
import io
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from pyarrow import parquet

from bench.batch.common import demo_prompts, write_shards
from tests.batch.s3 import s3_server
from tests.batch.support import FORKS, MIXED, arguments
from unmask.batch.output import remote
from unmask.cli.main import run

FLAGS = (*MIXED, "--max-num-seqs", 4)


def run_on_a_machine(argv, disk, environment):
    os.environ.update(environment)
    os.chdir(disk)
    tempfile.tempdir = disk
    sys.stderr = open("log", "w")  # noqa: SIM115 - until the process ends
    remote.PACES["s3"] = remote.Pace(every=0.05, at_most=60)  # so that kills also fall in the middle of uploads
    sys.exit(run(argv))


@contextmanager
def machine(s3, input, output):
    """The job's process. On leaving, it is killed and its disk is deleted."""
    with tempfile.TemporaryDirectory() as disk:
        argv = arguments(input, output, *FLAGS)
        process = FORKS.Process(target=run_on_a_machine, args=(argv, disk, s3.environment), daemon=True)
        process.start()
        try:
            yield process
        finally:
            process.kill()
            process.join()
        assert process.exitcode in (0, -signal.SIGKILL), Path(disk, "log").read_text()


def check_killed_job(s3, kills, rows, seed):
    """Returns the number of rows in the bucket after each kill."""
    rng, bucket, saved = random.Random(seed), s3.new_bucket(), []
    input, output = f"{bucket}/shards", f"{bucket}/out.parquet"
    lines = {}  # in each part of the remote journal

    def rows_saved():
        parts = (name for name in s3.files(f"{output}.partial") if name.endswith(".jsonl") and name not in lines)
        lines.update({name: s3.read(f"{output}.partial/{name}").count(b"\n") for name in parts})
        return sum(lines.values())

    with tempfile.TemporaryDirectory() as folder:
        shards, unbroken = (
            write_shards(Path(folder, "shards"), demo_prompts(rows), 5, mixed=True),
            Path(folder, "out.parquet"),
        )
        with machine(s3, shards, unbroken) as process:
            process.join()
        expected = parquet.read_table(unbroken)
        for shard in shards.iterdir():
            s3.write(f"{input}/{shard.name}", shard.read_bytes())
    for kill in range(1, kills + 1):
        with machine(s3, input, output) as process:
            if kill < kills:
                goal = max(rng.randrange(rows * kill // (2 * kills) + 1), rows_saved() + 1)
                while rows_saved() < goal and process.is_alive():
                    time.sleep(0.05)
                time.sleep(rng.uniform(0, 0.05))
            else:  # the last kill falls in the upload of the finished file

                def kills_at_the_end(method, path, process=process):
                    if method == "PUT" and path.endswith("out.parquet"):
                        process.kill()

                s3.refuses = kills_at_the_end
                process.join()
        assert process.exitcode == -signal.SIGKILL, "a run ended by itself; give more rows"
        s3.refuses = lambda method, path: False
        saved.append(rows_saved())
    with machine(s3, input, output) as process:
        process.join()
    table = parquet.read_table(io.BytesIO(s3.read(output)))
    assert table["id"].to_pylist() == [f"q{i}" for i in range(rows)], "rows are missing or repeated"
    assert table.equals(expected), "the table differs from the unbroken run's"
    assert not s3.files(f"{output}.partial")
    return saved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with s3_server() as s3:
        saved = check_killed_job(s3, options.kills, options.rows, options.seed)
    print(f"killed {len(saved)} times, with these rows in the bucket: {saved}")
    print(f"all {options.rows:,} rows are there once, and the table equals the unbroken local run's")


if __name__ == "__main__":
    main()
