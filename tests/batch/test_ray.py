"""On a real Ray, which listens on 127.0.0.1."""

import ipaddress
import json
import os
import signal

import psutil
import pytest

from tests.batch.support import MIXED, SAMPLED, batch, by_row, read_jsonl, spawn, wait_for_lines, write_jsonl
from tests.server.mixins import until
from unmask import SamplingParams
from unmask.batch import Generate

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")
cluster = pytest.importorskip("unmask.replicas.cluster")


@pytest.fixture(scope="module")
def address():
    with cluster.connect(min_cpus=2):
        yield ray.get_runtime_context().gcs_address


def test_a_local_ray_listens_on_loopback_only_and_runs_no_usage_server(address):
    assert address.startswith("127.0.0.1:")
    commands, listening = [], []
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            commands.append(" ".join(process.cmdline()))
            listening += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        except psutil.NoSuchProcess:
            continue
    assert any("gcs_server" in command for command in commands)
    assert not any("UsageStatsHead" in command for command in commands)
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_two_replicas_give_one_engines_answers_though_one_is_killed(address, mixed, tmp_path):
    output = tmp_path / "out.jsonl"
    flags = ("--replicas", 2, "--ray-address", address, "--cpus-per-replica", 1, "--max-num-seqs", 2)
    process = spawn(mixed.input, output, *MIXED, *flags)
    wait_for_lines(process, output, 10)
    os.kill(process.pid, signal.SIGSTOP)  # the job cannot end before the kill
    try:
        pids = {actor["Pid"] for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"}
        replicas = [child for child in psutil.Process().children(recursive=True) if child.pid in pids]
        assert len(replicas) == 2 and len(output.read_bytes().splitlines()) < 100
        replicas[0].kill()
    finally:
        os.kill(process.pid, signal.SIGCONT)
        process.join()
    log = process.log.read_text()
    assert process.exitcode == 0 and "will be retried" not in log, log
    assert by_row(output) == mixed.lines
    assert sorted(actor["NumRestarts"] for actor in ray._private.state.actors().values()) == [0, 1]


def test_ctrl_c_ends_the_replicas_without_talk_of_retries(address, unbroken, tmp_path):
    output = tmp_path / "out.jsonl"
    flags = ("--replicas", 1, "--ray-address", address, "--cpus-per-replica", 1, "--max-num-seqs", 1)
    process = spawn(unbroken.input, output, *SAMPLED, *flags)
    wait_for_lines(process, output, 1)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    log = process.log.read_text()
    assert process.exitcode == 130 and "task" not in log.lower(), log
    until(lambda: all(actor["State"] == "DEAD" for actor in ray._private.state.actors().values()))


def test_a_replicas_refusal_reaches_the_user_as_one_line(address, unbroken, tmp_path, capsys):
    assert batch(unbroken.input, tmp_path / "out.jsonl", "--replicas", 1, "--model", tmp_path) == 1
    assert capsys.readouterr().err.endswith("has no config.json, so it is not a model\n")


def test_more_replicas_than_a_local_ray_can_place_are_refused(address, unbroken, tmp_path, capsys):
    assert batch(unbroken.input, tmp_path / "out.jsonl", "--replicas", 4096, "--device", "cuda") == 1
    assert "needs 4096 GPUs" in capsys.readouterr().err


def test_map_batches_gives_the_commands_answers(address, unbroken):
    rows = [row | {"text": "mine"} for row in read_jsonl(unbroken.input)[:40]]
    rows.append({"id": "bad", "prompt": "", "text": "mine"})
    params = SamplingParams(seed=7, temperature=1.5, max_tokens=16)
    dataset = ray.data.from_items(rows, override_num_blocks=3).map_batches(
        Generate,
        fn_constructor_kwargs={"sampling_params": params, "chat": True, "device": "cpu"},
        compute=ray.data.ActorPoolStrategy(size=1, max_concurrent_calls_per_actor=2),
        batch_size=8,
    )
    answers = {row["id"]: row for row in dataset.take_all()}
    assert len(answers) == 41 and answers.pop("bad")["error"] == "the prompt is empty"
    for line in unbroken.lines[:40]:
        row = answers[line["id"]]
        assert (row["text"], row["input_text"], row["error"]) == (line["text"], "mine", None)
        assert row["completion_tokens"] == line["usage"]["completion_tokens"]
        assert json.loads(row["output"]) | {"row": line["row"]} == line


def test_a_replica_may_be_tensor_parallel(address, unbroken, tmp_path):
    input, flags = write_jsonl(tmp_path / "in.jsonl", read_jsonl(unbroken.input)[:8]), ("--tensor-parallel-size", 2)
    assert batch(input, tmp_path / "out.jsonl", *SAMPLED, "--replicas", 1, *flags) == 0
    assert by_row(tmp_path / "out.jsonl") == unbroken.lines[:8]
