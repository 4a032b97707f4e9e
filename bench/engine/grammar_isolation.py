"""Whether a grammar harms other requests, on a tiny model: `python -m bench.engine.grammar_isolation [names]`."""

import argparse
import asyncio
import json
import time
from collections import Counter
from typing import Any

import aiohttp
import psutil
from jsonschema import Draft202012Validator

from bench.serving.common import served, session
from bench.timing import run_named
from tests.support import SDAR, tiny_llm
from unmask import SamplingParams
from unmask.cli.bench.results import table

MEMORY_CAP = 2 * 10**9  # bytes
WORDS = {"type": "string", "maxLength": 1000, "pattern": r"^\S+(\s+\S+){0,99}$"}
NOT_SPACES = dict.fromkeys(range(0x1C, 0x20), "x")  # Python takes these for white space, and JSON Schema does not.
CHAIN = "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(6000)) + 'r6000 ::= "a"'
AMBIGUOUS = "start: e\ne: e e | e e e | /[a-z]/"
HOSTILE: dict[str, list[dict[str, Any]]] = {  # the bodies that are sent at once
    "an unclosed string of 65,000 escapes": [{"structured_outputs": {"grammar": 'start: "' + '\\"' * 65000}}],
    "20 regexes like `a{1000000}`": [{"structured_outputs": {"regex": f"a{{{10**6 + n}}}"}} for n in range(20)],
    "a chain of 6,000 GBNF rules": [{"structured_outputs": {"grammar": CHAIN}}],
    "a regex that is slow to compile": [{"structured_outputs": {"regex": "a?" * 30000}}],
    "128 answers of an ambiguous grammar": [
        {"structured_outputs": {"grammar": AMBIGUOUS}, "n": 128, "max_tokens": 600, "min_tokens": 600}
    ],
    "128 answers of 100 words at most": [{"structured_outputs": {"json": WORDS}, "n": 128, "max_tokens": 600}],
}


def megabytes(pid: int | None = None) -> float:
    """The resident memory of a process and its children."""
    process, total = psutil.Process(pid), 0
    for each in (process, *process.children()):
        try:
            total += each.memory_info().rss
        except psutil.NoSuchProcess:
            continue
    return total / 2**20


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def rows(args: argparse.Namespace) -> None:
    """Rows of up to 600 tokens under one schema: a string of at most 1,000 characters and 100 words.

    A page of the KV pool takes memory only once it is written, so the pool is one that the first 500 rows fill.
    """
    llm, counts = tiny_llm(SDAR, max_model_len=1024, num_pages=8192), Counter[str]()
    validator, started = Draft202012Validator(WORDS), time.perf_counter()
    for first in range(0, args.rows, 500):
        seeds = range(first, min(first + 500, args.rows))
        params = [SamplingParams(structured_outputs={"json": WORDS}, max_tokens=600, seed=seed) for seed in seeds]
        for output in llm.generate([[40, 41, 42]] * len(params), params):
            answer = output.outputs[0]
            text = json.loads(answer.text).translate(NOT_SPACES) if answer.finish_reason == "stop" else None
            is_invalid = text is not None and not validator.is_valid(text)
            counts["invalid" if is_invalid else answer.finish_reason] += 1
        print(
            f"{seeds.stop:,} rows: {megabytes():.0f} MB, {time.perf_counter() - started:.0f} s, {dict(counts)}",
            flush=True,
        )


def schemas(args: argparse.Namespace) -> None:
    """600 rows, each with a schema of its own that is short, or has a description of 2,500 characters."""
    llm, seconds = tiny_llm(SDAR), []
    llm.generate([[40]], SamplingParams(structured_outputs={"json_object": True}, max_tokens=1))
    for description in ("short", "long " * 500):
        own = ({"properties": {f"key{n}": {"type": "integer"}}, "description": description} for n in range(600))
        params = [SamplingParams(structured_outputs={"json": schema}, max_tokens=16, seed=0) for schema in own]
        started = time.perf_counter()
        llm.generate([[40]] * len(params), params)
        seconds.append(time.perf_counter() - started)
    ratio = seconds[1] / seconds[0]
    print(f"short {seconds[0]:.1f} s, long {seconds[1]:.1f} s: {ratio:.2f}x")


async def timed(client: aiohttp.ClientSession, body: dict[str, Any] | None) -> tuple[int, float]:
    """The status and the seconds of a completion, or without a body of /health."""
    started = time.perf_counter()
    request = client.post("/v1/completions", json={"prompt": [40]} | body) if body else client.get("/health")
    async with request as response:
        await response.read()
    return response.status, time.perf_counter() - started


async def beside(url: str, pid: int, bodies: list[dict[str, Any]], seconds: float) -> list[str]:
    """Sends small requests until the hostile ones have their replies, or for `seconds`."""
    async with session(url) as client:
        hostile = [asyncio.create_task(timed(client, body)) for body in bodies]
        deadline, waits, memory = time.perf_counter() + seconds, [], 0.0
        while time.perf_counter() < deadline and not all(task.done() for task in hostile):
            used = cpu_seconds(pid)
            replies = await asyncio.gather(timed(client, {"max_tokens": 16, "ignore_eos": True}), timed(client, None))
            if any(status != 200 for status, _ in replies):
                raise SystemExit(f"a small request failed: {replies}")
            waits.append([*(wait for _, wait in replies), cpu_seconds(pid) - used])
            memory = max(memory, megabytes(pid))
        done = [task.result() for task in hostile if not task.cancel()]
    outcome = f"{done[0][0]}, first after {min(wait for _, wait in done):.2f} s" if done else "still running"
    longest = map(max, zip(*waits, strict=True))
    return [outcome, *(f"{wait:.2f}" for wait in longest), f"{memory:.0f}"]


def hostile(args: argparse.Namespace) -> None:
    """The longest waits beside each hostile grammar, and the most memory that the server and its workers take.

    The server cannot allocate more than 2 GB of data, used or not. Each worker has a lower cap of its own.
    """
    with served(str(SDAR), "--max-model-len", "1024", "--device", "cpu") as (url, pid):
        psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        if psutil.Process(pid).memory_info().data > MEMORY_CAP:
            raise SystemExit("the server is over its cap before any request")
        results = [[name, *asyncio.run(beside(url, pid, bodies, args.seconds))] for name, bodies in HOSTILE.items()]
    print(table(["grammar", "its reply", "16 tokens, s", "/health, s", "server's CPU meanwhile, s", "MB"], results))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=10, help="for which a hostile request may run")
    run_named(parser, arguments, rows, schemas, hostile)


if __name__ == "__main__":
    main()
