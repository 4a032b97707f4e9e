"""`unmask bench --url` against the real server, and against a mock that fails in each way. All on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.server.support import serving

RANDOM = ("--prompt-tokens", 4, "--warmup", 0)
TEXT = {"choices": [{"index": 0, "text": "a", "finish_reason": None}]}
END = {"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 7}}
GOOD = [TEXT, END, USAGE, "[DONE]"]


@contextmanager
def mock(reply):
    """`reply(number, body)` gives a status, or the events of a stream; it may block between them."""
    bodies, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200 if self.path == "/v1/models" else 404, '{"data": [{"id": "mock"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                number = len(bodies)
                bodies.append(body)
            if isinstance(events := reply(number, body), int):
                return self.answer(events, json.dumps({"error": {"message": "too \x1b[31mbusy"}}))
            with suppress(ConnectionError):
                self.answer(200, ": a comment\r\n\r\n")
                for event in events:
                    self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode())

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def test_the_real_server_gives_the_counts_and_accuracy_of_the_offline_engine(bench):
    work = ("--tasks", "all", "--requests", 10, "--concurrency", "1,5", "--sweep", "commit=static steps=2")
    shared = ("--prompt-tokens", 16, "--shared-tokens", 32, "--requests", 2, "--max-tokens", 8, "--concurrency", "1,1")
    with serving("demo", api_key="secret") as remote:
        status, served, printed = bench("--url", f"{remote.url}/v1/", "--api-key", "secret", *work)
        _, repeated, _ = bench("--url", remote.url, "--api-key", "secret", *shared)
        refused = bench("--url", remote.url, *work)
    assert status == 0 and "secret" not in json.dumps(served) + printed.out + printed.err
    for ours, theirs in zip(served["results"], bench(*work)[1]["results"], strict=True):
        for figure in ("output_tokens", "prompt_tokens", "accuracy", "tokens_per_forward"):
            assert ours[figure] == theirs[figure] > 0, figure
    assert [result["cache_hit_share"] for result in repeated["results"]] == [32 / 96] * 2
    assert refused[0] == 1 and "HTTP 401" in refused[2].err


def test_the_first_token_is_timed_when_its_text_arrives(bench):
    def slow(number, body):
        yield {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
        for events in (GOOD[:1], GOOD[1:]):
            time.sleep(0.15)
            yield from events

    with mock(slow) as (url, bodies):
        status, report, _ = bench("--url", url, *RANDOM, "--requests", 1, "--sweep", "threshold=0.5")
    (result,) = report["results"]
    assert (status, result["output_tokens"], result["tokens_per_forward"]) == (0, 7, None)
    assert 0.15 <= result["first_token_seconds"]["p50"] < result["latency_seconds"]["p50"] - 0.01
    assert bodies[0].items() >= {"model": "mock", "stream": True, "threshold": 0.5}.items()
    assert "cache_salt" not in bodies[0]


def test_the_concurrency_is_reached_and_never_passed(bench):
    together, inside, counts = threading.Barrier(3, timeout=10), [], []

    def meet(number, body):
        inside.append(number)
        together.wait()
        counts.append(len(inside))
        together.wait()
        inside.remove(number)
        return GOOD

    with mock(meet) as (url, _):
        status, _, _ = bench("--url", url, *RANDOM, "--requests", 9, "--concurrency", 3)
    assert (status, counts) == (0, [3] * 9)


def test_at_a_rate_requests_do_not_wait_for_earlier_ones(bench):
    everyone = threading.Barrier(5, timeout=10)
    with mock(lambda *_: (everyone.wait(), GOOD)[1]) as (url, _):
        status, report, _ = bench("--url", url, *RANDOM, "--requests", 5, "--rate", 20)
    assert status == 0 and report["results"][0]["seconds"] >= 4 / 20


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (503, "HTTP 503: too [31mbusy"),
        (307, "HTTP 307"),
        ([TEXT, USAGE], "without a streamed finish_reason"),
        ([TEXT, END, "[DONE]"], "no usage"),
        ([TEXT, USAGE, {"error": {"message": "out of memory"}}], "out of memory"),
        ([TEXT, {"choices": [{"finish_reason": "abort"}]}, USAGE], "'abort'"),
        ([TEXT, "<html>"], "not in OpenAI's format"),
        ([TEXT, END, {"usage": {"completion_tokens": None}}], "not in OpenAI's format"),
    ],
)
def test_a_failed_request_is_reported_and_never_counted(bench, failure, message):
    with mock(lambda number, _: failure if number % 2 else GOOD) as (url, _):
        status, report, printed = bench("--url", url, *RANDOM, "--requests", 4)
    (result,) = report["results"]
    assert (status, result["failed"], result["output_tokens"]) == (1, 2, 14)
    assert "2 of 4 requests failed" in printed.err and message in printed.err


def test_a_silent_server_gives_no_throughput(bench):
    done = threading.Event()
    with mock(lambda *_: (done.wait(10), GOOD)[1]) as (url, _):
        status, report, printed = bench("--url", url, *RANDOM, "--requests", 2, "--timeout", 0.5)
        done.set()
    assert status == 1 and report["results"][0]["tokens_per_second"] is None
    assert "silent for 0.5 s" in printed.err and "tokens/s" not in printed.out


def test_an_unreachable_server_is_reported_before_any_run(bench):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # ours, and not listening
        status, report, printed = bench("--url", f"http://127.0.0.1:{deaf.getsockname()[1]}", *RANDOM)
    assert (status, report, printed.out) == (1, None, "")
    assert "cannot use the server" in printed.err and printed.err.count("\n") == 1


@pytest.mark.parametrize(
    ("prefix", "arguments", "message"),
    [
        ("", (), "--url takes the form"),
        ("http://", ("--model", "other"), "has no model 'other'; it has mock"),
        ("http://", ("--model", "demo"), "has no model 'demo'; it has mock"),
        ("http://", ("--profile",), "--profile needs an engine in this process"),
        ("http://", ("--page-size", 8), "--page-size is for the server to set"),
        ("http://", ("--api-key", "a\r\nX: b"), "printable ASCII"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(bench, prefix, arguments, message):
    with mock(lambda *_: GOOD) as (url, bodies):
        status, report, printed = bench("--url", prefix + url.removeprefix("http://"), *RANDOM, *arguments)
    assert (status, report, bodies) == (1, None, []) and message in printed.err
