"""The release's side of `bench.engine.host`, which runs this file in that checkout. A line in asks for a line out."""

import json
import sys
import time
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

import torch

from unmask import LLM, SamplingParams

PATCHES = ExitStack()  # they last as long as the process


def answers(options: dict[str, Any], prompts: list[list[int]], params: list[dict[str, Any]]) -> list[Any]:
    outputs = LLM(**options).generate(prompts, [SamplingParams(**each) for each in params], use_tqdm=False)
    return [(output.outputs[0].token_ids, output.outputs[0].text) for output in outputs]


@cache
def host_only(requests: int, context: int, tokens: int) -> Any:
    """The engine that the release's own benchmark times."""
    return import_module("bench.targets").host_only(PATCHES, requests, context, tokens)


def seconds(requests: int, context: int, tokens: int, steps: int) -> float:
    engine = host_only(requests, context, tokens)
    started = time.thread_time()
    for _ in range(steps):
        engine.step()
    spent = time.thread_time() - started
    assert engine.stats().running == requests and not engine.stats().preemptions
    return spent


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(globals()[name](*arguments)), flush=True)
