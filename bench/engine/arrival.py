"""The CPU time that a request costs before it runs, and a streamed chunk after: `python -m bench.engine.arrival`."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.cli.bench.results import table
from unmask.protocol import limits
from unmask.protocol.parse import CHAT, COMPLETIONS, parse_request

REQUESTS, ROUNDS = 300, 5
SETTINGS: dict[str, Any] = {"max_tokens": 32, "temperature": 0.5, "commit": "threshold", "threshold": 0.9}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TOKENS = list(range(40, 72))
PROMPTS = {COMPLETIONS: {"prompt": TOKENS}, CHAT: {"messages": [{"role": "user", "content": "sort 7 3 9 1"}]}}


def microseconds(work: Callable[[Any], object], items: Sequence[Any]) -> float:
    """This thread's CPU time for each item, in the best round."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for item in items:
            work(item)
        rounds.append(time.thread_time() - start)
    return min(rounds) / len(items) * 1e6


def endpoint_costs(llm: LLM, url: str) -> tuple[float, float]:
    """From a body's bytes to the engine's requests, and from an output to its chunk, before that is encoded."""
    raw = json.dumps(PROMPTS[url] | SETTINGS | STREAM | {"ignore_eos": True, "block_size": 1}).encode()

    def read(raw: bytes) -> Any:
        return parse_request(url, limits.read_json(raw), llm.inputs, "demo")

    call = read(raw)
    outputs = [output for _, output in llm.stream([call.requests[0].prompt], call.params)]

    def stream(request_id: str) -> list[Any]:
        chunker = call.chunker(request_id)
        return [chunk for output in outputs for chunk in chunker.chunks(0, output)]

    return microseconds(read, [raw] * REQUESTS), microseconds(stream, ["id"] * REQUESTS) / len(outputs)


def main() -> None:
    llm, params = LLM("demo", device="cpu"), SamplingParams(**SETTINGS)
    costs = {}
    for name, each in (
        ("one SamplingParams", [params] * REQUESTS),
        ("a seed each", [replace(params, seed=seed) for seed in range(REQUESTS)]),
    ):
        costs[f"prepare, {name}"] = microseconds(lambda own: llm.inputs.prepare(TOKENS, own), each)
    for url in PROMPTS:
        costs[f"{url}: reading the body and preparing"], costs[f"{url}: a chunk"] = endpoint_costs(llm, url)
    print(hardware())
    print(table(["work", "us"], [[name, f"{cost:.1f}"] for name, cost in costs.items()]))


if __name__ == "__main__":
    main()
