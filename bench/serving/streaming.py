"""Compares streaming through the server with `LLM.generate`, on a network too small to matter.

python -m bench.serving.streaming [--clients 256]

So it shows what the server itself costs. The clients run in this process, and the server in another.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from bench.engine.figures import static_rule
from bench.engine.host import BLOCK, PROMPT, options_for, prompts_of, write_model
from bench.serving.common import chunks, served, session
from bench.timing import hardware
from unmask import LLM, SamplingParams
from unmask.config.options import flag_of
from unmask.heap import frozen_heap


async def stream_all(url: str, prompts: list[Any], settings: dict[str, Any], clients: int) -> list[list[str]]:
    """Returns the pieces of each prompt's answer. A client sends its next request when its last one has ended."""
    pieces = {}

    async def work(queue: Iterator[tuple[int, Any]]) -> None:
        for number, prompt in queue:
            body = settings | {"prompt": prompt, "stream": True}
            async with client.post("/v1/completions", json=body, raise_for_status=True) as response:
                pieces[number] = [chunk["choices"][0]["text"] async for chunk in chunks(response)]

    async with session(url) as client:
        queue = enumerate(prompts)
        await asyncio.gather(*(work(queue) for _ in range(clients)))
    return [pieces[number] for number in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the other core is the clients'
    prompts, tokens = prompts_of(args.requests, PROMPT), args.requests * args.max_tokens
    print(f"{hardware()}\n{args.clients} clients, {args.requests} answers of {args.max_tokens} tokens, 4 a forward")
    by_clock, by_cpu = [], []
    with TemporaryDirectory() as folder:
        write_model(Path(folder))
        options = options_for(args.clients, args.max_tokens) | {"max_num_seqs": args.clients}
        llm = LLM(folder, **options)
        flags = [f"{flag_of(name)}={value}" for name, value in options.items()]
        # This process holds torch, and a collection that walked all of it would pause the clients.
        with served(folder, *flags, threads=1) as (url, pid), frozen_heap():
            server = psutil.Process(pid)
            for turn in range(args.rounds):  # the two take turns, so that a slow spell touches both
                settings = static_rule(BLOCK, args.max_tokens).given() | {"cache_salt": str(turn)}
                started, cpu = time.perf_counter(), time.process_time()
                outputs = llm.generate(prompts, SamplingParams(**settings), use_tqdm=False)
                offline, offline_cpu = time.perf_counter() - started, time.process_time() - cpu
                started, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
                streams = asyncio.run(stream_all(url, prompts, settings, args.clients))
                streamed, streamed_cpu = time.perf_counter() - started, sum(server.cpu_times()[:2]) - cpu
                if ["".join(pieces) for pieces in streams] != [output.outputs[0].text for output in outputs]:
                    raise SystemExit("the streamed answers differ from the offline ones")
                by_clock.append(offline / streamed)
                by_cpu.append(offline_cpu / streamed_cpu)
                print(
                    f"offline {tokens / offline:,.0f} tokens/s and {offline_cpu:.2f} s of CPU; "
                    f"streamed {tokens / streamed:,.0f} tokens/s and {streamed_cpu:.2f} s of the server's CPU, "
                    f"in {statistics.mean(map(len, streams)):.0f} chunks an answer",
                    flush=True,
                )
    print(f"median: {statistics.median(by_clock):.0%} of offline, and {statistics.median(by_cpu):.0%} by CPU time")


if __name__ == "__main__":
    main()
