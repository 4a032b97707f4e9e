"""What a grammar costs, and whether given schemas hold on every family: `python -m bench.engine.structured`."""

import argparse
import json
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from jsonschema.validators import validator_for

from bench.timing import hardware
from bench.workloads import SMOLLM
from tests.sampler.grammar.support import FAMILIES, closing, models, random_settings
from unmask import LLM, ParameterError, SamplingParams
from unmask.cli.bench.results import table
from unmask.demo.tasks import TASKS

# A regex that the task's right answers match, and one that makes the grammar step in at the first token.
DEMO = {"sort": ("[0-9]( [0-9])+", "[a-z]( [0-9])+"), "reverse": ("[a-z]+", "[0-9][a-z]+")}
NOTES = {  # too long for its `max_tokens`, so that both sides write as many tokens
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": {"topic": {"type": "string", "maxLength": 30}, "year": {"type": "integer"}},
        "required": ["topic", "year"],
        "additionalProperties": False,
    },
}


def compare(
    work: str, llm: LLM, texts: list[str], free: SamplingParams, held: SamplingParams, rounds: int
) -> list[str]:
    """The sides take turns, after a round that compiles the grammar."""
    prompts = [llm.prompts.chat([{"role": "user", "content": text}]) for text in texts]
    rates: list[list[float]] = [[], []]
    answers: list[Any] = [None, None]
    for side, params in [(0, free), (1, held)] * (rounds + 1):
        llm.engine.reset_prefix_cache()
        started = time.perf_counter()
        answers[side] = [output.outputs[0] for output in llm.generate(prompts, params)]
        rates[side].append(sum(len(answer.token_ids) for answer in answers[side]) / (time.perf_counter() - started))
    share = median(ours / theirs for theirs, ours in zip(rates[0][1:], rates[1][1:], strict=True))
    per_forward = (sum(len(a.token_ids) for a in side) / sum(a.forwards for a in side) for side in answers)
    same = sum(one.token_ids == other.token_ids for one, other in zip(*answers, strict=True))
    return [
        work,
        *(f"{median(side[1:]):,.0f}" for side in rates),
        f"{share:.0%}",
        *(f"{tokens:.2f}" for tokens in per_forward),
        f"{same} of {len(texts)}",
    ]


def throughput(requests: int, rounds: int, with_smollm: bool) -> None:
    demo, greedy, rows = LLM("demo"), SamplingParams(temperature=0), []
    for task, regexes in DEMO.items():
        texts = [problem.prompt for problem in TASKS[task].unseen(requests)]
        for regex in regexes:
            held = replace(greedy, structured_outputs={"regex": regex})
            rows.append(compare(f"demo, {task}, `{regex}`", demo, texts, greedy, held, 7 * rounds))
    if with_smollm:
        texts, short = [f"What happened in {1900 + n}?" for n in range(requests)], replace(greedy, max_tokens=32)
        sides = replace(short, ignore_eos=True), replace(short, structured_outputs={"json": NOTES})
        rows.append(compare("SmolLM2, a JSON schema", LLM(SMOLLM, max_model_len=256), texts, *sides, rounds))
    header = ["work", "free, tokens/s", "constrained", "share", "free, tokens a forward", "constrained", "unchanged"]
    print(f"{requests} requests at once\n\n{table(header, rows)}\n")


def read_schemas(folder: Path) -> dict[str, Any]:
    """A .json file is one schema. A line of a .jsonl file has a `name` and a `schema`."""
    lines = [json.loads(line) for file in sorted(folder.glob("*.jsonl")) for line in file.read_text().splitlines()]
    whole = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    return whole | {line["name"]: line["schema"] for line in lines}


def validity(schemas: dict[str, Any], families: list[str], folder: Path) -> None:
    """Each schema is answered twice on each tiny random checkpoint, with a random way of decoding each time."""
    llm_of, rng, compiled, rows = models(folder), random.Random(0), [], []
    for name, schema in schemas.items():
        try:
            llm_of(families[0]).engine.input_processor.resolve(SamplingParams(structured_outputs={"json": schema}))
            compiled.append(schema)
        except ParameterError as error:
            print(f"{name}: {error}")
    print(f"\n{len(compiled)} of {len(schemas)} schemas compile\n", flush=True)
    for family in families:
        llm, asked, counts = llm_of(family), compiled * 2, Counter[str]()
        common = {"max_tokens": 160, "extra_args": closing(llm, 12.0)}
        params = [
            SamplingParams(structured_outputs={"json": s}, **common, **random_settings(family, rng)) for s in asked
        ]
        for schema, output in zip(asked, llm.generate([[40, 41, 42]] * len(asked), params), strict=True):
            answer = output.outputs[0]
            valid = answer.finish_reason != "stop" or validator_for(schema)(schema).is_valid(json.loads(answer.text))
            counts[answer.finish_reason if valid else "invalid"] += 1
        rows.append([family, *(str(counts[name]) for name in ("stop", "invalid", "length", "error"))])
    print(table(["family", "valid", "invalid", "cut", "errors"], rows))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", type=Path, help="a folder of schemas to answer on every family")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--rounds", type=int, default=3, help="of the timings, whose median counts; 0 leaves them out")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check that this script runs")
    args = parser.parse_args(arguments)
    print(f"{hardware()}\n", flush=True)
    if args.rounds:
        throughput(*((2, 1, False) if args.tiny else (64, args.rounds, True)))
    if args.schemas:
        with TemporaryDirectory() as name:
            validity(read_schemas(args.schemas), args.families[: 1 if args.tiny else None], Path(name))


if __name__ == "__main__":
    main()
