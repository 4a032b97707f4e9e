"""Turns arithmetic problems into hybrid-reasoning training samples, laid out as unmask.decoders.hybrid decodes them."""

import random
import re
from collections.abc import Iterator

from tokenizers import Tokenizer

from unmask.demo.arithmetic import Problem, draw

from .batches import Sample, Token
from .checkpoint import END, HEADERS, MASK
from .reasoning import END_THINK, SIZE_TOKENS, THINK, THOUGHT_PAD
from .samples import system_message, turn

WORDINGS = {"{}": 78, "What is {}?": 16, "{}=": 6}
CHAT_SHARE, HISTORY_SHARE, CONTINUATION_SHARE = 0.65, 0.5, 0.14
# The hard part is keeping one's place in the chain. So rows whose output decoding never reads are taught to name the
# term that they belong to, by letter.
TERM_NAMES, TERM_WEIGHT = "abcdef", 0.2


class Writer:
    """Builds one sample from left to right. A causal token is a block of its own."""

    def __init__(self, tokenizer: Tokenizer, rng: random.Random) -> None:
        self.tokenizer, self.rng = tokenizer, rng
        self.rows: Sample = []
        self.position = 0

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def give(self, text: str) -> None:
        for token in self.ids(text):
            self._append([token])

    def predict(self, text: str, weight: float = 1.0) -> None:
        """Each token is the target of the row before it."""
        for token in self.ids(text):
            self.rows[-1] = self.rows[-1]._replace(weight=weight, target={token: 1.0})
            self._append([token])

    def denoise(self, block: list[int]) -> None:
        """A draft to learn from, then the finished block."""
        mask, start = self.ids(MASK)[0], self.position
        for position, (token, masked) in enumerate(zip(block, self._masks(block), strict=True), start):
            self.rows.append(Token(mask if masked else token, position, start, True, float(masked), {token: 1.0}))
        self._append(block)

    def name_term(self, first_row: int, term: int) -> None:
        target = {self.ids(TERM_NAMES[term])[0]: 1.0}
        for index, row in enumerate(self.rows[first_row:], first_row):
            if not row.draft:
                self.rows[index] = row._replace(weight=TERM_WEIGHT, target=target)

    def _append(self, block: list[int]) -> None:
        self.rows += [Token(token, position, self.position) for position, token in enumerate(block, self.position)]
        self.position += len(block)

    def _masks(self, block: list[int]) -> list[bool]:
        """Mostly what decoding meets: nothing but masks, or the operands without their result."""
        kind, equals = self.rng.random(), self.tokenizer.token_to_id("=")
        if kind < 0.45:
            return [True] * len(block)
        rate = self.rng.random()
        if kind < 0.8 and equals in block:
            cut = self.rng.choice([index for index, token in enumerate(block) if token == equals])
            return [index > cut and (index == cut + 1 or self.rng.random() < rate**0.5) for index in range(len(block))]
        return [self.rng.random() < rate for _ in block]


def samples(tokenizer: Tokenizer, rng: random.Random) -> Iterator[Sample]:
    while True:
        problem, writer, chat = draw(rng, held_out=False), Writer(tokenizer, rng), rng.random() < CHAT_SHARE
        if chat and rng.random() < HISTORY_SHARE:
            writer.give(_history(rng))
        before, chain, after = _question(problem, rng)
        writer.give(HEADERS["user"] + before if chat else before)
        for term, text in enumerate(re.split(r"(?= [+-] |(?<! )[+-])", chain)):
            first_row = len(writer.rows)
            writer.give(text)
            writer.name_term(first_row, term)
        writer.give(after + END + HEADERS["assistant"] if chat else after)
        if rng.random() < CONTINUATION_SHARE:
            yield _continue(writer, ("Steps: " if chat else ": ") + "; ".join(problem.steps) + ".")
        else:
            yield _think(writer, problem)


def _think(writer: Writer, problem: Problem) -> Sample:
    writer.give(THINK)
    # A first term that is one digit takes no step.
    for term, step in enumerate(problem.steps, 0 if problem.prompt[1] == "*" else 1):
        thought = writer.ids(step)
        size = min(size for size in SIZE_TOKENS if size >= len(thought))
        writer.predict(SIZE_TOKENS[size], weight=2.0)  # one row, but a wrong size loses the whole problem
        first_row = len(writer.rows) - 1
        writer.denoise(thought + writer.ids(THOUGHT_PAD) * (size - len(thought)))
        writer.name_term(first_row, term)
    writer.predict(END_THINK, weight=2.0)
    writer.predict(_answer(problem) + END, weight=0.5)
    return writer.rows[:-1]


def _continue(writer: Writer, text: str) -> Sample:
    rest, size = writer.ids(text + END), 0
    while rest:
        size = writer.rng.choice(list(SIZE_TOKENS))
        block, rest = rest[:size], rest[size:]
        writer.denoise(block + writer.ids(END) * (size - len(block)))
    return writer.rows[:-size]


def _question(problem: Problem, rng: random.Random) -> tuple[str, str, str]:
    """The words before the chain, the chain with or without spaces, and the words after it."""
    before, after = rng.choices(list(WORDINGS), list(WORDINGS.values()))[0].split("{}")
    spaced = rng.choices(("", "+-*", "+-"), (65, 28, 7))[0]
    return before, "".join(f" {symbol} " if symbol in spaced else symbol for symbol in problem.prompt), after


def _answer(problem: Problem) -> str:
    return f"The answer is \\boxed{{{problem.value}}}"


def _history(rng: random.Random) -> str:
    """A system message, the ledger's notes, earlier exchanges, or several of these."""
    lines = [system_message(rng)] if rng.random() < 0.25 else []
    if rng.random() < 0.35:
        notes = [step for _ in range(rng.choice((1, 1, 2))) for step in draw(rng, held_out=False).steps]
        lines.append("Notes: " + "; ".join(notes))
    text = turn("system", "\n".join(lines)) if lines else ""
    for _ in range(rng.choice((0, 0, 1) if lines else (1, 1, 2, 3))):
        earlier = draw(rng, held_out=False)
        text += turn("user", "".join(_question(earlier, rng))) + turn("assistant", _answer(earlier))
    return text
