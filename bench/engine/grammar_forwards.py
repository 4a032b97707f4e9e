"""Counts tokens per forward under JSON schemas, on tiny random checkpoints: `python -m bench.engine.grammar_forwards`.

Random weights resist a schema at nearly every token, so this is the worst case. Nothing is timed.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.engine.structured import NOTES
from tests.sampler.grammar.support import closing, models
from unmask import LLM, SamplingParams
from unmask.cli.bench.results import table

SCALAR = {"type": ["string", "integer"], "maxLength": 12}  # Unlike that of `NOTES`, its first token is not forced.
DECODINGS: list[tuple[str, dict[str, Any]]] = [
    ("sdar", {}),
    ("sdar", {"commit": "static", "steps": 2, "block_size": 8}),
    ("diffusion_gemma", {"steps": 8}),
    ("diffusion_gemma", {"steps": 8, "entropy_bound": 8.0}),
]


def tokens_per_forward(llm: LLM, requests: int, settings: dict[str, Any]) -> str:
    prompts = [[40 + number, 41, 42] for number in range(requests)]
    params = [SamplingParams(max_tokens=64, temperature=1.0, seed=seed, **settings) for seed in range(requests)]
    answers = [output.outputs[0] for output in llm.generate(prompts, params)]
    return f"{sum(len(answer.token_ids) for answer in answers) / sum(answer.forwards for answer in answers):.2f}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check that this script runs")
    requests, decodings = (1, DECODINGS[:1]) if parser.parse_args(arguments).tiny else (16, DECODINGS)
    with TemporaryDirectory() as folder:
        llm_of, rows = models(Path(folder)), []
        for family, decoding in decodings:
            llm = llm_of(family)
            held = [{"structured_outputs": {"json": each}, "extra_args": closing(llm, 4.0)} for each in (NOTES, SCALAR)]
            counts = (tokens_per_forward(llm, requests, decoding | form) for form in ({"ignore_eos": True}, *held))
            rows.append([family, str(decoding), *counts])
    print(table(["family", "settings", "free", "array of objects", "string or integer"], rows))


if __name__ == "__main__":
    main()
