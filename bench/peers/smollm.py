"""unmask beside transformers and llama.cpp on SmolLM2-135M: `python -m bench.peers.smollm`.

Each decodes the same prompts greedily to a fixed length, with the same threads. Time includes the prefill.
In the float32 rows all compute in float32; unmask keeps the checkpoint's bfloat16 weights and widens them as it goes.
llama.cpp f16 reads as many bytes as that.
In the NVFP4 rows both keep the tied embedding in 16 bits.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bench.timing import best_seconds, hardware
from bench.workloads import MIXED_LENGTHS, NEW_TOKENS, SMOLLM, random_prompts
from unmask import LLM, SamplingParams
from unmask.benchmark.report import table
from unmask.models.loading.folder import ModelFolder

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]  # prompts and a count of new tokens -> those tokens

SINGLE = MIXED_LENGTHS.index(84)  # the prompt nearest to the mean length
NEAR_TIE = 0.05  # nats. llama.cpp keeps its KV in 16 bits, which can flip a choice this close


@dataclass(frozen=True)
class Contender:
    name: str
    opener: str  # module:function, a context manager that takes the model's folder and `way`, and gives a `Generate`
    way: str
    peer: str | None = None
    single: bool = True  # it also runs one request


class Result(NamedTuple):
    tokens_per_second: float
    answers: Tokens


CONTENDERS = (
    Contender("unmask float32", "bench.peers.smollm:open_unmask", "float32"),
    Contender("unmask NVFP4", "bench.peers.smollm:open_unmask", "nvfp4"),
    Contender("llama.cpp f32", "bench.peers.llama_cpp:open_peer", "float32", "llama.cpp"),
    Contender("llama.cpp f16", "bench.peers.llama_cpp:open_peer", "float16", "llama.cpp"),
    Contender("llama.cpp NVFP4", "bench.peers.llama_cpp:open_peer", "nvfp4", "llama.cpp"),
    Contender("transformers generate", "bench.peers.hugging_face:open_peer", "generate", "generate", False),
    Contender("transformers generate_batch", "bench.peers.hugging_face:open_peer", "batch", "generate_batch", False),
)
NEEDS = {
    "llama.cpp": {"llama_cpp": "llama-cpp-python", "gguf": "gguf"},
    "generate": {"transformers": "transformers"},
    "generate_batch": {"transformers": "transformers"},
}
# Ours, its baseline, whether on one request, and the ratio to reach.
TARGETS = (
    ("unmask float32", "transformers generate", False, 4),
    ("unmask float32", "transformers generate_batch", False, 4),
    ("unmask float32", "llama.cpp f32", False, 1.5),
    ("unmask NVFP4", "llama.cpp NVFP4", False, 2.5),
    ("unmask NVFP4", "llama.cpp NVFP4", True, 1),
    ("unmask NVFP4", "unmask float32", False, 1),
    ("unmask NVFP4", "unmask float32", True, 1),
)


@contextmanager
def open_unmask(folder: Path, way: str) -> Iterator[Generate]:
    llm = LLM(folder, device="cpu", quantization="nvfp4" if way == "nvfp4" else None)

    def generate(prompts: Tokens, count: int) -> Tokens:
        llm.reset_prefix_cache()
        outputs = llm.generate(prompts, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True), False)
        return [output.outputs[0].token_ids for output in outputs]

    yield generate


def race(ways: dict[Contender, Generate], prompts: Tokens, count: int, rounds: int) -> dict[Contender, Result]:
    """Each one's best round, and its answers."""
    answers = {}

    def run(contender: Contender) -> None:
        answers[contender] = ways[contender](prompts, count)
        assert [len(answer) for answer in answers[contender]] == [count] * len(prompts)

    times = best_seconds(*(partial(run, contender) for contender in ways), rounds=rounds, seconds=1e-3)
    return {c: Result(len(prompts) * count / seconds, answers[c]) for c, seconds in zip(ways, times, strict=True)}


def gaps(llm: Callable[[], LLM], prompts: Tokens, ours: Tokens, theirs: Tokens) -> list[float]:
    """For each answer that differs, how much less likely unmask finds their first different token, in nats."""
    differing = [(prompt, a, b) for prompt, a, b in zip(prompts, ours, theirs, strict=True) if a != b]
    scorer, found = llm() if differing else None, []
    for prompt, own, other in differing:
        first = next(index for index, (a, b) in enumerate(zip(own, other, strict=True)) if a != b)
        (output,) = scorer.generate(prompt + other[: first + 1], SamplingParams(max_tokens=1, prompt_logprobs=1), False)
        scores = output.prompt_logprobs[-1]
        found.append(max(score.logprob for score in scores.values()) - scores[other[first]].logprob)
    return found


def installed(peers: list[str]) -> list[Contender]:
    missing = {peer: [package for module, package in NEEDS[peer].items() if not find_spec(module)] for peer in peers}
    for peer in filter(missing.get, peers):
        print(f"{peer} is left out: pip install {' '.join(missing[peer])}")
    return [c for c in CONTENDERS if c.peer is None or (c.peer in peers and not missing[c.peer])]


def print_speeds(speeds: dict[tuple[str, bool], float], requests: int) -> None:
    rows = [
        [name, f"{speed:.1f}", f"{speeds[name, True]:.1f}" if (name, True) in speeds else "-"]
        for (name, single), speed in speeds.items()
        if not single
    ]
    print("\n" + table(["tokens/s, at 1 token per forward", f"{requests} requests", "1 request"], rows))
    rows = []
    for ours, theirs, single, target in TARGETS:
        if (theirs, single) in speeds:
            ratio = speeds[ours, single] / speeds[theirs, single]
            goal = f"{target}x: {'met' if ratio >= target else 'MISSED'}"
            rows.append([f"{ours} / {theirs}", str(1 if single else requests), f"{ratio:.2f}x", goal])
    print("\n" + table(["", "requests", "ratio", "target"], rows) + "\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=NEEDS, default=list(NEEDS), help="with no names, unmask alone")
    parser.add_argument("--requests", type=int, default=16, choices=range(1, 17), metavar="1..16", help="the shortest")
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each, of which the fastest counts")
    args = parser.parse_args(arguments)
    folder = ModelFolder.find(SMOLLM)
    folder.fetch_weights()
    prompts = random_prompts(MIXED_LENGTHS, folder.config.size("vocab_size"))[: args.requests]
    print(f"{hardware()}\n{len(prompts)} prompts, {sum(map(len, prompts))} tokens in all; {args.new_tokens} new each")

    ways = {}
    with ExitStack() as stack:
        for contender in installed(args.peers):
            module, _, function = contender.opener.partition(":")
            ways[contender] = stack.enter_context(getattr(import_module(module), function)(folder.path, contender.way))
            ways[contender](prompts[:2], 2)
        together = race(ways, prompts, args.new_tokens, args.rounds)
        singles = {contender: generate for contender, generate in ways.items() if contender.single}
        alone = race(singles, prompts[: SINGLE + 1][-1:], args.new_tokens, args.rounds)
    speeds = {
        (c.name, results is alone): results[c].tokens_per_second for results in (together, alone) for c in results
    }
    answers = {contender: result.answers for contender, result in together.items()}
    print_speeds(speeds, len(prompts))

    widest = 0.0
    for contender in (c for c in answers if c.peer and c.way != "nvfp4"):
        found = gaps(partial(LLM, folder.path, device="cpu"), prompts, answers[CONTENDERS[0]], answers[contender])
        rest = f"; the rest part at tokens up to {max(found):.3f} nats apart" if found else ""
        print(f"{contender.name}: {len(prompts) - len(found)} of {len(prompts)} answers equal unmask's{rest}")
        widest = max([widest, *found])
    if widest > NEAR_TIE:
        print(f"The float32 answers DISAGREE: that is more than a near-tie of {NEAR_TIE} nats.")
    return int(widest > NEAR_TIE)


if __name__ == "__main__":
    raise SystemExit(main())
