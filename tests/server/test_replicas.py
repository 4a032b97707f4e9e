"""`unmask serve --replicas` on a real Ray, which listens on 127.0.0.1. The last test stops the shared server."""

import ipaddress
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import zstandard

from tests.server.mixins import PATIENCE, until
from tests.server.support import HELLO, MODEL, Remote, joined, overflowing
from tests.support import SDAR
from unmask import SamplingParams
from unmask.cli.main import run
from unmask.protocol.limits import MAX_BODY_BYTES

ray = pytest.importorskip("ray")
cluster = pytest.importorskip("unmask.replicas.cluster")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def address():
    with cluster.connect(min_cpus=3):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="module")
def server(address, tmp_path_factory):
    command = [sys.executable, "-m", "unmask", "serve", "--model", SDAR, "--served-model-name", MODEL, "--port", "0"]
    command += ["--replicas", "2", "--ray-address", address, "--cpus-per-replica", "1", "--api-key", "sesame"]
    command += ["--device", "cpu", "--backend", "cpu", "--max-model-len", "256", "--num-pages", "512"]
    command += ["--sampler-mixins", "tests.server.mixins:Puppet"]
    log = tmp_path_factory.mktemp("replicas") / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=Path(__file__).parents[2])
    try:
        until(lambda: "serving" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        remote = Remote(re.search(r"serving tiny on (http://127\.0\.0\.1:\d+)", log.read_text())[1], "sesame")
        remote.process, remote.log = process, log
        until(lambda: remote.metric("unmask:replicas") == 2)
        yield remote
    finally:
        process.kill()


def by_replica(server, name):
    return {sample.labels["replica"]: sample.value for sample in server.samples() if sample.name == name}


def in_engines(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


def replica_pids():
    actors = ray._private.state.actors().values()
    return [actor["Pid"] for actor in actors if actor["State"] == "ALIVE" and "SERVE_REPLICA" in actor["Name"]]


def test_a_shared_prefix_stays_on_one_replica_and_different_ones_use_both(server):
    prefixes = [list(range(start, start + 64)) for start in (10, 25, 40, 55, 70, 85)]
    for prefix in prefixes:
        for ending in range(4):
            usage = server.complete([*prefix, 10 + ending], max_tokens=1).usage
            assert usage.prompt_tokens_details.cached_tokens == (64 if ending else 0)
    until(lambda: server.metric("vllm:prompt_tokens_total") == 24 * 65)
    assert [tokens > 0 for tokens in by_replica(server, "vllm:prompt_tokens_total").values()] == [True, True]
    for letter in "abcdef":
        system = {"role": "system", "content": f"{letter}x" * 30}
        replies = [server.chat([system, {"role": "user", "content": word}], max_tokens=1) for word in "pqr"]
        assert all(reply.usage.prompt_tokens_details.cached_tokens >= 32 for reply in replies[1:])


def test_grammars_are_enforced_and_refused_on_every_replica(server):
    form = {"grammar": 'root ::= [a-c]{3} "é" | "(" root ")"'}
    before = by_replica(server, "vllm:generation_tokens_total")
    with ThreadPoolExecutor(8) as clients:
        replies = clients.map(
            lambda first: server.complete([first] * 20, structured_outputs=form, bad_words=["("]), range(100, 116)
        )
        assert all(re.fullmatch("[a-c]{3}é", reply.choices[0].text) for reply in replies)
    after = by_replica(server, "vllm:generation_tokens_total")
    assert [after[name] > before.get(name, 0) for name in after] == [True, True]
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat(structured_outputs={"json": {"uniqueItems": True}})


def test_replicas_give_the_offline_answers_plain_and_streamed(server, offline):
    def ask(seed):
        prompt, fields = f"{seed} hello", {"seed": seed, "max_tokens": 24, "temperature": 1.0}
        streamed = joined(server.complete(prompt, stream=True, **fields), lambda choice: choice.text)[0]
        return server.complete(prompt, **fields).choices[0].text, streamed

    params = [SamplingParams(seed=seed, max_tokens=24, temperature=1.0) for seed in range(8)]
    outputs = offline.generate([f"{seed} hello" for seed in range(8)], params)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [(output.outputs[0].text,) * 2 for output in outputs]
    reply = server.chat(seed=0, max_tokens=24, temperature=1.0).choices[0].message.content
    assert reply == offline.chat(HELLO, params[0])[0].outputs[0].text


def test_responses_are_relayed_and_routed_by_their_instructions(server, offline):
    for letter in "ghij":
        asked = {"model": MODEL, "instructions": f"{letter}y" * 30, "max_output_tokens": 8, "extra_body": {"seed": 1}}
        plain = server.client.responses.create(input="p", **asked)
        last = list(server.client.responses.create(input="p", stream=True, **asked))[-1].response
        assert last.output_text == plain.output_text and last.usage.input_tokens_details.cached_tokens >= 32
    messages = [{"role": "system", "content": asked["instructions"]}, {"role": "user", "content": "p"}]
    assert plain.output_text == offline.chat(messages, SamplingParams(seed=1, max_tokens=8))[0].outputs[0].text


def test_the_key_the_limits_and_the_errors_are_the_single_servers(server):
    key = {"Authorization": "Bearer sesame", "X-Request-Id": "mine"}
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(MODEL).id] == [MODEL]
    assert server.http.get("/v1/models").json()["error"]["code"] == "invalid_api_key"
    assert server.http.get("/nowhere", headers=key).status_code == 404
    for body, status, param in (
        (b"{", 400, "body"),
        (b"[]", 400, "body"),
        (b'{"prompt": "a\\ud800"}', 400, "prompt"),
        (b'{"prompt": "a", "n": 0}', 400, "n"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "body"),
    ):
        response = server.http.post("/v1/completions", content=body, headers=key)
        assert (response.status_code, response.json()["error"]["param"]) == (status, param)
        assert response.headers["x-request-id"] == response.headers["x-typesafe-request-id"] == "mine"
    packed = zstandard.compress(b'{"prompt": "hello"}')
    counted = server.http.post("/tokenize", content=packed, headers=key | {"Content-Encoding": "zstd"})
    assert (
        counted.json()["tokens"]
        == server.http.post("/tokenize", json={"prompt": "hello"}, headers=key).json()["tokens"]
    )
    assert server.http.post("/v1/systemone", content=b"{", headers=key).json()["error"]["param"] == "body"
    with pytest.raises(openai.APIError, match="generation failed"):
        list(server.complete(stream=True, extra_args={"fail": True}))
    failing = {"input": "hi", "stream": True, "extra_args": {"fail": True}}
    passed_on = {"Origin": "https://app.example", "Host": "gateway.example"}  # with the key, neither matters
    stream = server.http.post("/v1/responses", json=failing, headers=key | passed_on).text
    assert re.findall("event: (.+)", stream)[-2:] == ["error", "response.failed"]
    for status, count in (("400", 4), ("413", 1), ("500", 1)):
        assert server.metric("unmask:http_requests_total", route="/v1/completions", status=status) == count


def test_a_disconnect_frees_the_pages(server, tmp_path):
    until(lambda: not in_engines(server))
    go = tmp_path / "go"
    with server.complete(stream=True, n=64, **LONG, extra_args={"wait_for": str(go)}):
        until(lambda: in_engines(server))
    until(lambda: server.metric("unmask:http_requests_total", status="499"))
    go.touch()
    until(lambda: not in_engines(server) and not server.metric("vllm:kv_cache_usage_perc"))
    assert server.metric("vllm:generation_tokens_total") < 64 * 200


def test_a_gateway_reads_the_load_of_all_replicas_in_one_series(server, tmp_path):
    until(lambda: not in_engines(server))
    go = tmp_path / "go"
    stream = server.complete(stream=True, n=3, max_tokens=4, extra_args={"wait_for": str(go)})
    until(lambda: in_engines(server))
    series = {}
    for sample in server.samples():
        series.setdefault(sample.name, []).append(sample)
    go.touch()
    assert list(stream)
    until(lambda: not in_engines(server))
    for name, weight in (("num_requests_running", 1), ("num_requests_waiting", 1), ("kv_cache_usage_perc", 0.5)):
        (whole,), (first, second) = series[f"vllm:{name}"], series[f"unmask:replica_{name}"]
        assert (whole.labels, whole.value) == ({"model_name": MODEL}, (first.value + second.value) * weight)
    assert [pool.labels for pool in series["vllm:cache_config_info"]] == [
        {"block_size": "16", "num_gpu_blocks": "1024"}
    ]


def test_nothing_listens_beyond_loopback(server):
    processes = [process for process in psutil.Process().children(recursive=True) if process.is_running()]
    assert len({process.pid for process in processes} & set(replica_pids())) == 2
    pids = {process.pid for process in processes}
    listening = [c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_a_killed_replica_fails_only_its_own_requests(server, tmp_path):
    go = tmp_path / "go"
    body = {"input": "hi", "stream": True, "extra_args": {"wait_for": str(go)}}
    request = server.http.build_request("POST", "/v1/responses", json=body, headers={"Authorization": "Bearer sesame"})
    stream = server.http.send(request, stream=True)
    until(lambda: in_engines(server))
    waiting, running = (by_replica(server, f"unmask:replica_num_requests_{kind}") for kind in ("waiting", "running"))
    (busy,) = [replica for replica in waiting if waiting[replica] + running[replica]]
    (pid,) = [actor["Pid"] for actor in ray._private.state.actors().values() if actor["Name"].endswith(busy)]
    psutil.Process(pid).kill()
    last_event = stream.read().split(b"event: ")[-1]
    assert last_event.startswith(b"response.failed") and b"replica failed" in last_event
    for prompt in ("hello", "another", "third"):
        assert server.complete(prompt, max_tokens=4, ignore_eos=True).usage.completion_tokens == 4
        assert server.http.get("/health").status_code == server.http.get("/ready").status_code == 200


def test_a_model_that_cannot_answer_gets_one_line_and_leaves_the_clusters_other_server_alone(server, tmp_path, capfd):
    model = str(overflowing(tmp_path / "model"))
    assert run(["serve", model, "--replicas", "1", "--cpus-per-replica", "1", "--port", "0", "--num-pages", "64"]) == 1
    printed = capfd.readouterr().err
    assert any(line.startswith(f"unmask: {model} cannot answer a request") for line in printed.splitlines())
    assert "Traceback" not in printed
    assert server.complete(max_tokens=1).choices


def test_ray_keeps_the_number_of_replicas(server):
    """The killed one's replacement has loaded during the last test."""
    until(lambda: server.metric("unmask:replicas") == len(replica_pids()) == 2)


def test_sigterm_finishes_accepted_requests_and_removes_the_replicas(server, offline, tmp_path):
    go, fields = tmp_path / "go", {"seed": 1, "max_tokens": 24}
    stream = server.complete("a secret", stream=True, **fields, extra_args={"wait_for": str(go)})
    server.process.send_signal(signal.SIGTERM)
    until(lambda: server.http.get("/ready").status_code == 503)
    with pytest.raises(openai.InternalServerError, match="shutting down"):
        server.complete()
    go.touch()
    (output,) = offline.generate(["a secret"], SamplingParams(**fields))
    assert joined(stream, lambda choice: choice.text) == [output.outputs[0].text]
    assert server.process.wait(PATIENCE) == 0
    assert "secret" not in server.log.read_text()
    until(lambda: not replica_pids())
