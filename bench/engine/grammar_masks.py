"""What grammars cost the host with a vocabulary of 150,000 tokens: `python -m bench.engine.grammar_masks`.

The vocabulary is SmolLM2's, filled up with pairs of its tokens. The model is a tiny random one, which is made to want
answers that differ from each other. Every answer gets a mask in every step, as when the model resists its grammar.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download

from bench.timing import hardware
from bench.workloads import SMOLLM
from tests.sampler.grammar.support import encode
from tests.support import SDAR
from unmask import LLM, SamplingParams
from unmask.cli.bench.results import table
from unmask.logits_processors import LogitsProcessor
from unmask.protocol.tools.formats import PLAIN
from unmask.protocol.tools.grammar import calls_grammar
from unmask.sampler.grammar.calls import CallsForm

SENTENCE = "the quick study of rivers shows how early towns grew along trade routes in dry years"
JSON_GBNF = r"""
root   ::= "{" ws (string ws ":" ws value ws ("," ws string ws ":" ws value ws)*)? "}"
value  ::= root | string | [0-9]+ | "[" ws (value ws ("," ws value ws)*)? "]"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" ["\\nt])* "\""
ws     ::= [ \n]{0,8}
"""


def record_schema(text: dict[str, Any]) -> dict[str, Any]:
    properties = {"title": text, "year": {"type": "integer"}, "summary": text}
    return {"type": "object", "properties": properties, "required": list(properties)}


FORMS = {
    "a schema with free strings": {"json": record_schema({"type": "string"})},
    "a schema with `maxLength`": {"json": record_schema({"type": "string", "maxLength": 400})},
    "JSON in GBNF": {"grammar": JSON_GBNF},
    "a regex": {"regex": r'\{"title": "[^"]*", "year": \d+, "summary": "[\w ]*"\}'},
    "a tool call": CallsForm(grammar=calls_grammar(PLAIN, {"note": record_schema({"type": "string"})}, True, None, {})),
    "a schema in Lark": {"grammar": f"start: %json {json.dumps(record_schema({'type': 'string'}))}"},
    "other Lark": {"grammar": f"start: record+\nrecord: %json {json.dumps(record_schema({'type': 'string'}))}"},
}


class Wants(LogitsProcessor):
    """Favours the tokens of extra_args["text"], but at the first position extra_args["first"] even more."""

    def start(self, request: Any) -> Any:
        return request.params.extra_args, request.generated[0]

    def process(self, state: Any, logits: Any, positions: Any) -> None:
        (wish, start), (row,) = state, logits.numpy()
        row[wish["text"][positions[0] - start]] += 100
        if positions[0] == start:
            row[wish["first"]] += 200


def large_model(folder: Path, size: int) -> LLM:
    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_text())
    vocabulary, rng = tokenizer["model"]["vocab"], random.Random(0)
    common = list(vocabulary)[17:8000]
    while len(vocabulary) < size:
        vocabulary.setdefault(rng.choice(common) + rng.choice(common).lstrip("Ġ"), len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(Path(hf_hub_download(SMOLLM, "tokenizer_config.json")).read_text())
    config = json.loads((Path(SDAR) / "config.json").read_text())
    config |= {"model_type": "qwen3", "architectures": None, "vocab_size": len(vocabulary), "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(str(folder), load_format="dummy", logits_processors=[Wants], max_model_len=256, max_num_seqs=256)


def timed(method: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    return call


def mask_seconds(llm: LLM, form: Any, requests: int, steps: int, seed: int) -> list[float]:
    """The time of each step's masks: making them, and putting them where the device gets them from."""
    engine, rng, processor = llm.engine, random.Random(seed), llm.engine.runner.head.grammar_mask
    for number in range(requests):
        title, summary = (" ".join(rng.choices(SENTENCE.split(), k=count)) for count in (rng.randint(2, 9), 50))
        text = json.dumps({"title": title, "year": rng.randrange(2000), "summary": summary})
        if form is FORMS["a tool call"]:
            text = f"{PLAIN.opening}note{PLAIN.after_name}{text}"
        wish = {"text": encode(llm, text), "first": encode(llm, "Sure")[0]}  # The grammar steps in at once.
        params = SamplingParams(structured_outputs=form, temperature=0, extra_args=wish)
        engine.add(engine.input_processor.prepare([1], params, str(number)), "one caller")
    engine.step()
    making: list[float] = []
    sending: list[float] = []
    processor.prepare, processor.plan = timed(processor.prepare, making), timed(processor.plan, sending)
    for _ in range(steps):
        if ended := engine.step():
            raise SystemExit(f"an answer ended early: {ended[0].outputs[0]}")
    del processor.prepare, processor.plan
    for number in range(requests):
        engine.abort(str(number))
    return [one + other for one, other in zip(making, sending, strict=True)]


def longest_pause(work: Callable[[], object]) -> tuple[float, float]:
    """How long the work takes on another thread, and the longest that this thread cannot run meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        ticks = [time.perf_counter()]
        future = pool.submit(work)
        while not future.done():
            time.sleep(0.0005)
            ticks.append(time.perf_counter())
        future.result()
    return ticks[-1] - ticks[0], max(later - earlier for earlier, later in pairwise(ticks))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--steps", type=int, default=40, help="at most 50, which is as long as the answers are")
    args = parser.parse_args(arguments)
    print(f"{hardware()}\n", flush=True)
    with TemporaryDirectory() as name:
        llm, rows = large_model(Path(name), 150_000), []
        inputs = llm.engine.input_processor
        seconds, pause = longest_pause(inputs.grammars.vocabulary)
        print(f"Indexing the vocabulary, which a server does as it starts: {seconds:.2f} s, pause {pause:.2f} s\n")
        for work, form in FORMS.items():
            first_use = longest_pause(lambda form=form: inputs.resolve(SamplingParams(structured_outputs=form)))
            first, later = (mask_seconds(llm, form, args.requests, args.steps, seed) for seed in range(2))
            rows.append([work, *(f"{1e3 * each:.1f}" for each in (*first_use, mean(first), mean(later), max(first)))])
    header = ["grammar", "compiling, ms", "longest pause", "masks, ms a step: first use", "later", "slowest step"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
