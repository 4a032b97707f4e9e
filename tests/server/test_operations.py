"""What a gateway relies on: probes, metrics, the key, the queue's bound, timeouts, disconnects and failures."""

import asyncio
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.requests import Request

from tests.server.mixins import PATIENCE, until
from tests.server.support import Remote, gated, serving
from tests.support import SDAR
from unmask import AsyncLLM, SamplingParams
from unmask.heap import no_collection
from unmask.server import run
from unmask.server.config import ServerConfig
from unmask.server.http import ServiceError
from unmask.server.service import Job, Service


def assert_idle(server):
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    until(lambda: not any(map(server.metric, gauges)))


def test_probes_answer_in_the_middle_of_a_step(server):
    with gated() as (gate, fields), server.complete(list(range(20)), stream=True, **fields):
        gate.allow(1)
        until(lambda: gate.arrivals == 2)
        assert [server.http.get(path).status_code for path in ("/health", "/ready", "/v1/models")] == [200] * 3
        assert server.metric("vllm:num_requests_running") == 1
        assert server.metric("vllm:kv_cache_usage_perc") == 2 / 512
        assert server.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="512") == 1
    assert_idle(server)


def test_metrics_count_what_was_served():
    with serving(engine={"num_pages": 6}) as server:
        fields = {"max_tokens": 8, "ignore_eos": True, "commit": "static", "steps": 2}
        for _ in range(2):
            server.complete(list(range(20)), **fields)
        for name, value in {
            "vllm:prompt_tokens_total": 40,
            "vllm:generation_tokens_total": 16,
            "vllm:prefix_cache_hits_total": 16,
            "vllm:num_preemptions_total": 0,
            "vllm:e2e_request_latency_seconds_count": 2,
            "vllm:time_to_first_token_seconds_count": 2,
            "vllm:request_prefill_time_seconds_count": 2,
            "vllm:request_prompt_tokens_sum": 40,
            "vllm:request_generation_tokens_sum": 16,
            "vllm:request_max_num_generation_tokens_sum": 16,
            "unmask:tokens_per_forward": 2,
            "unmask:request_tokens_per_forward_sum": 4,
        }.items():
            assert server.metric(name) == value, name
        gaps = server.metric("vllm:inter_token_latency_seconds_sum")
        assert 0 < gaps <= server.metric("vllm:request_decode_time_seconds_sum")
        assert server.metric("vllm:request_success_total", finished_reason="length") == 2
        assert server.metric("unmask:http_requests_total", route="/v1/completions", status="200") == 2
        before = server.metric("vllm:inter_token_latency_seconds_count")
        server.complete(list(range(20)), n=2, **fields | {"steps": 1, "max_tokens": 16})  # a step for each of 4 blocks
        assert server.metric("vllm:inter_token_latency_seconds_count") - before == 2 * 3
        server.complete(n=3, **fields | {"max_tokens": 60})
        assert server.metric("vllm:num_preemptions_total") > 0


def test_the_key_guards_all_but_the_probes():
    with serving(api_key="sesame") as server:
        assert server.complete(max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError) as refusal:
            Remote(server.url, "sesam").complete()
        assert refusal.value.code == "invalid_api_key" and refusal.value.request_id
        assert {server.http.get(path).status_code for path in ("/v1/models", "/tokenizer_info", "/health/")} == {401}
        assert server.http.post("/tokenize", headers={"authorization": "Bearer é".encode()}).status_code == 401
        assert {server.http.get(path).status_code for path in ("/health", "/ready", "/metrics")} == {200}


def test_a_request_keeps_its_id_or_gets_one(server):
    def id_for(given):
        return server.http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]

    assert id_for("trace-1") == "trace-1"
    assert len({"a b", "x" * 200, id_for("a b"), id_for("x" * 200), id_for("")}) == 5
    reply = server.complete(max_tokens=1)
    assert reply.id == f"cmpl-{reply._request_id}"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages_before_the_next_step(stream):
    def disconnects():
        return server.metric("unmask:http_requests_total", status="499")

    with serving() as server, gated() as (gate, fields):
        with server.send_raw({"prompt": ["a", "b"], "n": 2, "stream": stream} | fields):
            until(lambda: gate.arrivals)
        until(disconnects)
        gate.allow()
        assert_idle(server)
        assert gate.arrivals == 1


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_end_badly_are_freed_without_the_collector(stream, monkeypatch):
    """A busy server collects only once it has grown."""
    jobs, init = [], Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, *args: jobs.append(weakref.ref(job)) or init(job, *args))
    with serving(request_timeout=0.3) as server, no_collection():
        for fields in ({"max_tokens": -1}, {"extra_args": {"fail": True}}):
            server.http.post("/v1/completions", json={"prompt": "a", "stream": stream} | fields)
        with gated() as (gate, fields):
            with server.send_raw({"prompt": "a", "stream": stream} | fields):  # a client that hangs up
                until(lambda: gate.arrivals)
            server.http.post("/v1/completions", json={"prompt": "a", "stream": stream} | fields)  # a timeout
        assert len(jobs) == 4
        until(lambda: not any(job() for job in jobs))


def test_a_full_queue_gets_503_before_any_stream_header():
    with serving(engine={"max_num_seqs": 1}, max_queue=2) as server:
        with gated() as (_, fields):
            accepted = [server.complete(stream=True, n=n, **fields | {"max_tokens": 4}) for n in (2, 1)]
            with pytest.raises(openai.InternalServerError) as refusal:
                server.complete(stream=True)
        assert (refusal.value.status_code, refusal.value.code) == (503, "queue_full")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert [list(stream)[-1].choices[0].finish_reason for stream in accepted] == ["length"] * 2
        assert len(server.complete(n=8, max_tokens=1).choices) == 8


def test_work_in_rounds_goes_on_when_the_queue_has_filled_since_its_first():
    service = Service(ServerConfig(max_queue=2), "tiny")

    def admit():
        return service.admit(Request({"type": "http", "state": {"own_id": "", "tokens": (0, 0)}}))

    async def run_round(job):
        outputs = job.submit([job.llm.inputs.prepare([1, 2], SamplingParams(max_tokens=1, n=2))])
        return [len(output.outputs) async for _, output in outputs]

    async def interleave():
        with admit() as first, admit() as second:
            assert await run_round(first) == [2]
            service.reserve(second, 5)
            assert await run_round(first) == [2]
            with pytest.raises(ServiceError, match="queue is full"), admit():
                pass

    with AsyncLLM(SDAR, device="cpu", max_model_len=64, max_num_seqs=1) as llm:
        service.start(llm)
        asyncio.run(interleave())


def test_a_request_that_takes_too_long_is_ended():
    with serving(request_timeout=0.3) as server:
        with gated() as (gate, fields):
            with pytest.raises(openai.InternalServerError) as late:
                server.complete(**fields)
            assert (late.value.status_code, late.value.code) == (504, "timeout")
            with pytest.raises(openai.APIError, match="request timeout"):
                list(server.complete(stream=True, **fields))
            with server.send_raw({}, length=100) as connection:
                assert connection.recv(12) == b"HTTP/1.1 408"
        assert_idle(server)
        assert gate.arrivals <= 1


def test_a_fault_in_one_answer_fails_that_request_alone(server):
    with pytest.raises(openai.InternalServerError, match="told to fail"):
        server.complete(extra_args={"fail": True})
    with pytest.raises(openai.APIError, match="told to fail"):
        list(server.complete(stream=True, extra_args={"fail": True}))
    assert server.complete(max_tokens=1).choices


def test_a_bug_in_a_route_gets_the_error_shape_and_an_id(server, monkeypatch):
    monkeypatch.setattr(server.service.llm.inputs, "prepare", None)
    with pytest.raises(openai.InternalServerError) as failure:
        server.complete()
    assert failure.value.request_id in failure.value.message


def test_when_the_engine_dies_clients_get_errors_and_health_turns_503():
    with serving() as server, gated() as (gate, fields), ThreadPoolExecutor() as pool:
        plain = pool.submit(server.complete, **fields)
        until(lambda: gate.arrivals)
        stream = server.complete(stream=True, **fields)
        server.service.llm.engine.runner.forward = None
        gate.allow()
        assert (plain.exception().status_code, plain.exception().code) == (503, "engine_dead")
        with pytest.raises(openai.APIError, match="the engine has failed"):
            list(stream)
        assert {server.http.get(path).status_code for path in ("/health", "/ready", "/v1/models")} == {503}
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_a_loading_server_is_alive_but_not_ready(monkeypatch):
    may_load, load = threading.Event(), run.AsyncLLM
    monkeypatch.setattr(run, "AsyncLLM", lambda **options: may_load.wait(PATIENCE) and load(**options))
    with serving(wait=False) as server:
        statuses = [server.http.get(path).status_code for path in ("/health", "/metrics", "/ready", "/v1/models")]
        may_load.set()
        assert statuses == [200, 200, 503, 503]
        until(lambda: server.http.get("/ready").status_code == 200)


def test_requests_that_outlast_the_drain_get_an_error():
    with serving(drain_timeout=0.05) as server, gated() as (_, fields):
        stream = server.complete(stream=True, **fields)
        server.signal()
        with pytest.raises(openai.APIError, match="shut down before"):
            list(stream)
