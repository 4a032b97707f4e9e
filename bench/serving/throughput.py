"""Compares served throughput with offline, on the same requests and at the same concurrency.

python -m bench.serving.throughput [--model M] [--clients 32]
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from typing import Any

from bench.serving.common import chat_text, served, session
from bench.timing import hardware
from unmask import LLM, SamplingParams

TOPICS = ("tides", "sourdough", "binary search", "glaciers", "the violin", "vaccines", "inflation", "owls")
Body = dict[str, Any]


def make_bodies(count: int, max_tokens: int) -> list[Body]:
    """Lengths differ, so that requests leave and join one by one."""
    return [
        {
            "messages": [{"role": "user", "content": f"Question {i}: explain {TOPICS[i % len(TOPICS)]} to a child."}],
            "max_tokens": max_tokens // 2 + i * 7 % (max_tokens // 2 + 1),
        }
        for i in range(count)
    ]


async def run_served(url: str, bodies: list[Body], clients: int, fields: Body) -> list[str]:
    texts = {}

    async def work(queue: Iterator[tuple[int, Body]]) -> None:
        for number, body in queue:
            async with client.post("/v1/chat/completions", json=body | fields, raise_for_status=True) as response:
                texts[number] = await chat_text(response)

    async with session(url) as client:
        queue = enumerate(bodies)
        await asyncio.gather(*(work(queue) for _ in range(clients)))
    return [texts[number] for number in range(len(bodies))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bodies = make_bodies(args.requests, args.max_tokens)
    llm = LLM(args.model, max_num_seqs=args.clients, num_pages=2048)
    seconds: dict[str, list[float]] = {"offline": [], "plain": [], "streamed": []}
    with served(args.model, "--max-num-seqs", str(args.clients), "--num-pages", "2048") as (url, _):
        llm.chat(bodies[0]["messages"], SamplingParams(max_tokens=2))
        asyncio.run(run_served(url, bodies[:1], 1, {"max_tokens": 2}))
        for turn in range(args.rounds):
            for way, times in seconds.items():  # they take turns, so that a slow spell touches them all
                fields: Body = {"temperature": 0, "ignore_eos": True, "cache_salt": f"{way} {turn}"}
                start = time.perf_counter()
                if way == "offline":
                    params = [SamplingParams(max_tokens=body["max_tokens"], **fields) for body in bodies]
                    outputs = llm.chat([body["messages"] for body in bodies], params, use_tqdm=False)
                    answers = [output.outputs[0] for output in outputs]
                else:
                    texts = asyncio.run(run_served(url, bodies, args.clients, fields | {"stream": way == "streamed"}))
                    assert texts == [answer.text for answer in answers], "served answers differ from offline ones"
                times.append(time.perf_counter() - start)
    tokens = sum(len(answer.token_ids) for answer in answers)
    per_forward = tokens / sum(answer.forwards for answer in answers)
    print(hardware())
    print(f"{args.model}: {len(bodies)} requests, {args.clients} at once, {per_forward:.1f} tokens per forward")
    for way, times in seconds.items():
        ratios = [offline / own for offline, own in zip(seconds["offline"], times, strict=True)]
        each = ", ".join(f"{ratio:.0%}" for ratio in ratios)
        rate = tokens / statistics.median(times)
        print(f"{way:9}{rate:7,.0f} tokens/s  {statistics.median(ratios):.0%} of offline (by round: {each})")


if __name__ == "__main__":
    main()
