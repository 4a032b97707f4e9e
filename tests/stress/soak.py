"""Soaks the server with good, malformed and abandoned requests, and checks every answer against the offline one.

python -m tests.stress.soak [--clients 256] [--requests 10000]

It does so twice: with `demo`, and with a tiny random LLaDA, since only a bidirectional model has approximate caches.
"""

import argparse
import asyncio
import gc
import http.client
import json
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.serving.common import chat_text, served, session
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.demo.tasks import TASKS

CHAT = "/v1/chat/completions"
PROBES = ("/health", "/metrics")
PAGES = 1024  # few enough that the prefix cache fills, and the pool is all touched, early in the run
SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 8}, "sure": {"type": "boolean"}},
    "required": ["answer", "sure"],
    "additionalProperties": False,
}
# A request has one of its model's ways to decode, and one of these.
SETTINGS = (
    {},
    {"temperature": 0.8},
    {"stop": ["a", "3"]},
    {"structured_outputs": {"json": SCHEMA}},
    {"structured_outputs": {"regex": "[0-9 ]{2,12}"}, "temperature": 0.8, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
)
CANVAS = {"max_tokens": 16, "block_size": 8}
DECODING: dict[str, list[dict[str, Any]]] = {
    "demo": [{"max_tokens": 64} | way for way in ({}, {"commit": "apd"}, {"block_size": 4})],
    "tests/data/llada": [CANVAS | {"approximate_cache": cache} for cache in (None, "prefix", "dual")],
}
FAULTS = (
    {"temperature": -1},
    {"messages": [{"role": "user"}]},
    {"max_tokens": 10**6},
    {"n": 10**6},
    {"model": "other"},
    {"structured_outputs": {"regex": "("}},
    {"cache_salt": "\ud800"},
    {"metadata": json.loads("[" * 100 + "]" * 100)},
    None,  # half a body
)


@dataclass(frozen=True, slots=True)
class Case:
    kind: str  # good, malformed or abandoned
    body: str
    expected: str | None = None


def make_cases(model: str, count: int) -> list[Case]:
    rng, tasks = random.Random(0), list(TASKS.values())
    chats = [[{"role": "user", "content": rng.choice(tasks).draw(rng, held_out=False).prompt}] for _ in range(count)]
    settings = [{"seed": number} | rng.choice(DECODING[model]) | rng.choice(SETTINGS) for number in range(count)]
    outputs = LLM(model).chat(chats, [SamplingParams(**fields) for fields in settings], use_tqdm=False)
    cases = []
    for number, (messages, fields, output) in enumerate(zip(chats, settings, outputs, strict=True)):
        body: dict[str, Any] = {"messages": messages, "stream": rng.random() < 0.5} | fields
        if number % 10 == 3:
            fault = rng.choice(FAULTS)
            cases.append(Case("malformed", json.dumps(body | fault) if fault else json.dumps(body)[:30]))
        elif number % 10 == 7:  # long enough to be running still when its client leaves
            long = {"max_tokens": 400, "stop": None, "ignore_eos": "structured_outputs" not in fields}
            cases.append(Case("abandoned", json.dumps(body | long)))
        else:
            cases.append(Case("good", json.dumps(body), output.outputs[0].text))
    return cases


async def attempt(client: aiohttp.ClientSession, case: Case) -> str:
    """The outcome. Those that start with "bad" fail the soak."""
    if case.kind == "abandoned":
        try:
            async with asyncio.timeout(random.uniform(0.05, 0.5)), client.post(CHAT, data=case.body) as response:
                await response.read()
        except TimeoutError:
            return "disconnected"
        return {200: "finished before the disconnect", 503: "queue full"}.get(response.status, "bad status")
    async with client.post(CHAT, data=case.body) as response:
        if response.status == 200:
            return "right answer" if await chat_text(response) == case.expected else "bad answer"
        error = (await response.json())["error"]
        if error["code"] == "queue_full":
            return "queue full"
        refused = case.kind == "malformed" and response.status < 500 and error["param"]
        return "refused by name" if refused else f"bad status {response.status}"


async def drive(url: str, pid: int, cases: list[Case], clients: int) -> tuple[Counter[str], list[float]]:
    """Returns the outcomes, and the server's resident MiB after each tenth of the requests."""
    outcomes, memory, server = Counter[str](), [], psutil.Process(pid)

    async def work(queue: Iterator[tuple[int, Case]]) -> None:
        for number, case in queue:
            while (outcome := await attempt(client, case)) == "queue full":
                outcomes[outcome] += 1
                await asyncio.sleep(1)
            outcomes[outcome] += 1
            if number % (len(cases) // 10) == 0:
                memory.append(server.memory_info().rss / 2**20)

    async with session(url) as client:
        queue = enumerate(cases, 1)
        await asyncio.gather(*(work(queue) for _ in range(clients)))
    return outcomes, memory


def probe(url: str, pipe: Connection) -> None:
    """In a process of its own, so that the clients' event loop does not count as the server's latency."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    seconds: dict[str, list[float]] = {path: [] for path in PROBES}
    while not pipe.poll(0.05):  # a gateway's pace
        for path in PROBES:
            start = time.perf_counter()
            status, _ = get(connection, path)
            seconds[path].append(time.perf_counter() - start if status == 200 else float("inf"))
    pipe.send(seconds)


def get(connection: http.client.HTTPConnection, path: str) -> tuple[int, str]:
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def final_metrics(url: str) -> Counter[str]:
    time.sleep(0.5)  # the last disconnects are still on their way
    _, text = get(http.client.HTTPConnection(url.removeprefix("http://")), "/metrics")
    totals: Any = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                totals[sample.labels.get("status", sample.name)] += sample.value
    return totals


def soak(model: str, requests: int, clients: int) -> bool:
    cases = make_cases(model, requests)
    gc.freeze()
    with served(model, "--num-pages", str(PAGES)) as (url, pid):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=probe, args=(url, theirs), daemon=True).start()
        start = time.perf_counter()
        outcomes, memory = asyncio.run(drive(url, pid, cases, clients))
        seconds = time.perf_counter() - start
        ours.send("stop")
        latencies = ours.recv()
        metrics = final_metrics(url)
    p99 = {path: np.percentile(values, 99) for path, values in latencies.items()}
    statuses = {name: int(count) for name, count in metrics.items() if name.isdigit()}
    print(f"{model}: {len(cases):,} requests from {clients} clients in {seconds:.1f} s: {dict(outcomes)}")
    print(f"statuses at the server: {statuses}; {metrics['unmask:tokens_per_forward']:.1f} tokens per forward")
    print("resident MiB after each tenth:", *(f"{size:.0f}" for size in memory))
    for path, values in latencies.items():
        figures = f"median {np.median(values) * 1e3:.1f}, p99 {p99[path] * 1e3:.1f}, most {max(values) * 1e3:.1f}"
        print(f"{path}, {len(values)} probes, ms: {figures}")
    gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting")
    errors = sum(count for status, count in statuses.items() if status.startswith("5"))
    checks = {
        "no wrong or lost answer": outcomes["right answer"] == sum(case.kind == "good" for case in cases),
        "no 5xx but the queue's": errors == outcomes["queue full"] and not any(o.startswith("bad") for o in outcomes),
        "memory within 5% after the second tenth": max(memory[1:]) <= 1.05 * memory[1],
        "all pages free": all(name in metrics and metrics[name] == 0 for name in gauges),
        "probes within 100 ms at p99": max(p99.values()) <= 0.1,
    }
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--models", nargs="+", choices=DECODING, default=DECODING)
    args = parser.parse_args()
    print(hardware())
    passed = [soak(model, args.requests, args.clients) for model in args.models]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
