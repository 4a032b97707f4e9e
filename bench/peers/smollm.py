"""unmask beside transformers and llama.cpp on SmolLM2-135M: `python -m bench.peers.smollm`.

Each decodes the same prompts greedily to a fixed length, with the same threads. Time includes the prefill.
unmask's float32 keeps the checkpoint's bfloat16 weights and widens them as it goes, so it reads as many bytes as
llama.cpp's f16. Its int8 and NVFP4 quantize activations, as Q8_0 and Q4_0 do. llama.cpp runs with flash attention and
without, and the faster counts.
"""

import argparse
import re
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
from unmask.cli.bench.results import table
from unmask.models.loading.folder import ModelFolder

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]  # prompts and a count of new tokens -> those tokens

SINGLE = MIXED_LENGTHS.index(84)  # the prompt nearest to the mean length
NEAR_TIE = 0.05  # nats. llama.cpp keeps its KV in 16 bits, which can flip a choice this close


@dataclass(frozen=True)
class Contender:
    name: str
    opener: str  # module:function, a context manager that takes the model's folder and `way`, and gives a `Generate`
    way: tuple[object, ...]
    peer: str | None = None
    single: bool = True  # it also runs one request
    exact: bool = True  # its answers should be those of float32


class Result(NamedTuple):
    tokens_per_second: float
    answers: Tokens


OURS, LLAMA_CPP, TRANSFORMERS = (
    f"bench.peers.{name}" for name in ("smollm:open_unmask", "llama_cpp:open_peer", "hugging_face:open_peer")
)
CONTENDERS = (
    Contender("unmask float32", OURS, (None,)),
    Contender("unmask int8", OURS, ("int8",), exact=False),
    Contender("unmask NVFP4", OURS, ("nvfp4",), exact=False),
    *(
        Contender(f"llama.cpp {kind}", LLAMA_CPP, (kind, flash), "llama.cpp", exact=kind.startswith("f"))
        for kind in ("f32", "f16", "Q8_0", "Q4_0")
        for flash in (False, True)
    ),
    Contender("transformers generate", TRANSFORMERS, ("generate",), "generate", single=False),
    Contender("transformers generate_batch", TRANSFORMERS, ("batch",), "generate_batch", single=False),
)
NEEDS = {
    "llama.cpp": {"llama_cpp": "llama-cpp-python", "gguf": "gguf"},
    "generate": {"transformers": "transformers"},
    "generate_batch": {"transformers": "transformers"},
}
# Ours, its baseline, and whether on one request.
RATIOS = (
    ("unmask float32", "transformers generate", False),
    ("unmask float32", "transformers generate_batch", False),
    ("unmask float32", "llama.cpp f32", False),
    ("unmask float32", "llama.cpp f16", False),
    ("unmask float32", "llama.cpp f16", True),
    ("unmask int8", "llama.cpp Q8_0", False),
    ("unmask int8", "llama.cpp Q8_0", True),
    ("unmask NVFP4", "llama.cpp Q4_0", False),
    ("unmask NVFP4", "llama.cpp Q4_0", True),
    ("unmask NVFP4", "unmask float32", False),
    ("unmask NVFP4", "unmask float32", True),
)


@contextmanager
def open_unmask(folder: Path, quantization: str | None) -> Iterator[Generate]:
    llm = LLM(folder, device="cpu", quantization=quantization, quantize_activations=bool(quantization))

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
    for ours, theirs, single in RATIOS:
        if (ours, single) in speeds and (theirs, single) in speeds:
            ratio = speeds[ours, single] / speeds[theirs, single]
            rows.append([f"{ours} / {theirs}", str(1 if single else requests), f"{ratio:.2f}x"])
    print("\n" + table(["", "requests", "ratio"], rows) + "\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=NEEDS, default=list(NEEDS), help="with no names, unmask alone")
    parser.add_argument("--only", default="", help="a regular expression for the names that race, as 'int8|Q8_0'")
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
        for contender in (c for c in installed(args.peers) if re.search(args.only, c.name)):
            module, _, function = contender.opener.partition(":")
            ways[contender] = stack.enter_context(getattr(import_module(module), function)(folder.path, *contender.way))
            ways[contender](prompts[:2], 2)
        together = race(ways, prompts, args.new_tokens, args.rounds)
        singles = {contender: generate for contender, generate in ways.items() if contender.single}
        alone = race(singles, prompts[: SINGLE + 1][-1:], args.new_tokens, args.rounds)
    speeds: dict[tuple[str, bool], float] = {}
    for results in (together, alone):
        for contender, result in results.items():
            key = contender.name, results is alone
            speeds[key] = max(speeds.get(key, 0), result.tokens_per_second)
    answers = {contender: result.answers for contender, result in together.items()}
    print_speeds(speeds, len(prompts))

    widest = 0.0
    for contender in (c for c in answers if c.peer and c.exact and CONTENDERS[0] in answers):
        found = gaps(partial(LLM, folder.path, device="cpu"), prompts, answers[CONTENDERS[0]], answers[contender])
        rest = f"; the rest part at tokens up to {max(found):.3f} nats apart" if found else ""
        print(f"{contender.name}: {len(prompts) - len(found)} of {len(prompts)} answers equal unmask's{rest}")
        widest = max([widest, *found])
    if widest > NEAR_TIE:
        print(f"The float32 answers DISAGREE: that is more than a near-tie of {NEAR_TIE} nats.")
    return int(widest > NEAR_TIE)


if __name__ == "__main__":
    raise SystemExit(main())
