"""How often `suffix` restores, to the character, 1 to 4 tokens that were cut from a sentence of Python's help text.

The rule of the search was chosen on the even-numbered help topics, so these sentences are in none of those.
"""

import argparse
import random
import re
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from unmask import LLM
from unmask.protocol.parse import parse_request

MAX_TOKENS = 8


class Cut(NamedTuple):
    prompt: str
    missing: str
    suffix: str
    length: int  # in tokens


def sentences(names: list[str]) -> set[str]:
    """The topics' sentences of plain prose."""
    paragraphs = (" ".join(paragraph.split()) for name in names for paragraph in topics[name].split("\n\n"))
    found = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=\.) ", paragraph))
    return {sentence for sentence in found if re.fullmatch(r"[A-Z][\w ,\-]{70,150}\.", sentence)}


def cuts(model: str, count: int) -> list[Cut]:
    tokenizer, draws, names = AutoTokenizer.from_pretrained(model), random.Random(0), sorted(topics)
    unseen, made = sorted(sentences(names[1::2]) - sentences(names[::2])), []
    for number, text in enumerate(draws.choices(unseen, k=count)):
        ends = [end for _, end in tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping]
        length = number % 4 + 1
        before = draws.randrange(1, len(ends) - length - 2)
        start, end = ends[before], ends[before + length]
        made.append(Cut(text[:start], text[start:end], text[end:], length))
    return made


def complete(llm: LLM, cut: Cut, **limits: Any) -> str:
    body = {"prompt": cut.prompt, "suffix": cut.suffix, "temperature": 0, **limits}
    call = parse_request("/v1/completions", body, llm.inputs, "model")
    llm.engine.add(*call.requests)
    while not (outputs := llm.engine.step()):
        pass
    return call.response("id", outputs)["choices"][0]["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--spans", type=int, default=40)
    args = parser.parse_args()
    llm, spans = LLM(args.model), cuts(args.model, args.spans)
    ways = {
        f"found, up to {MAX_TOKENS}": lambda cut: complete(llm, cut, max_tokens=MAX_TOKENS),
        f"always {MAX_TOKENS}": lambda cut: complete(llm, cut, min_tokens=MAX_TOKENS, max_tokens=MAX_TOKENS),
        "the true one": lambda cut: complete(llm, cut, min_tokens=cut.length, max_tokens=cut.length),
    }
    for name, fill in ways.items():
        restored = [cut.length for cut in spans if fill(cut) == cut.missing]
        by_length = [restored.count(length) for length in range(1, 5)]
        print(f"length {name}: {len(restored)} of {len(spans)} restored; by length {by_length}", flush=True)


if __name__ == "__main__":
    main()
