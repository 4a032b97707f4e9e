"""Turns the demo's tasks into block-diffusion training samples."""

import random
import string
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

from unmask.demo.tasks import TASKS, WORDS, Problem

from .batches import Sample, Token
from .checkpoint import ANSWER, END, HEADERS, MASK
from .odds import right_characters

TASK_SHARES = {"sort": 27, "reverse": 20, "upper": 9, "shuffle": 18, "split": 26}  # harder tasks get more
BLOCK_SHARES = {8: 78, 4: 12, 16: 8, 32: 2}
SYSTEM_MESSAGES = ("You are a helpful assistant.", "You are helpful.", "Be brief.", "Answer briefly.", "Be exact.")


def samples(tokenizer: Tokenizer, rng: random.Random) -> Iterator[Sample]:
    end, mask = tokenizer.encode(END + MASK).ids
    ids = {character: tokenizer.encode(character).ids[0] for character in string.printable}
    while True:
        problem = _problem(rng)
        if rng.random() < 0.45:
            # Nothing ends a plain prompt, so its answer opens with a token that decodes to nothing. The prompt then
            # ends at that token or at the first mask, whichever positions have been committed.
            texts = ("", problem.prompt, ANSWER, problem.solution)
        else:
            texts = (_history(rng), turn("user", problem.prompt) + HEADERS["assistant"], "", problem.solution)
        history, prompt, opening, answer = (tokenizer.encode(text).ids for text in texts)

        size = rng.choices(list(BLOCK_SHARES), list(BLOCK_SHARES.values()))[0]
        # A jump in position after the history stands in for a long chat, at no cost in tokens.
        start = len(history) + (rng.randrange(300) if history and rng.random() < 0.3 else 0)
        given = [*enumerate(history), *enumerate(prompt, start)]
        first = start + len(prompt)
        reply = [*opening, *answer, end]
        several_open = rng.random() < 0.15
        reply += [end] * (-(first + len(reply)) % size + (size if several_open and rng.random() < 0.15 else 0))

        # Wrong tokens teach the model to edit. Those of the answer itself are the mistakes that decoding makes.
        wrong_rate = 0.2 if rng.random() < 0.15 else 0.0
        mistakes = [*answer, *answer, *prompt[-4:-2], end]
        shown = []
        for position, token in enumerate(reply, first):
            if position == first or position % size == 0:
                # A fixed answer is mostly decoded from a block of masks alone; the others token by token.
                mask_rate = 1.0 if rng.random() < (0.5 if problem.task.fixed_answer else 0.05) else rng.random()
            if rng.random() < mask_rate:
                token = mask
            elif position >= first + len(opening) and rng.random() < wrong_rate:
                token = rng.choice(mistakes)
            shown.append(token)

        targets = [{token: 1.0} for token in reply]
        if not problem.task.fixed_answer:
            span = slice(len(opening), len(opening) + len(answer))
            blocks = (first + np.arange(len(reply))) // size
            odds = right_characters(problem, np.array(shown[span]) == mask, blocks[span])
            targets[span] = [{ids[character]: share for character, share in shares.items()} for shares in odds]
        noisy = [
            Token(token, position, position // size, not several_open, 1.0 if token == mask else 0.4, target)
            for position, (token, target) in enumerate(zip(shown, targets, strict=True), first)
        ]

        context = [Token(token, position, position // size) for position, token in given]
        if several_open:
            yield context + noisy
            continue
        shared = [token._replace(draft=True) for token in context if token.block == noisy[0].block]
        clean = context + [Token(token, position, position // size) for position, token in enumerate(reply, first)]
        yield [token for token in clean if token.block < noisy[-1].block] + shared + noisy


def _problem(rng: random.Random) -> Problem:
    name = rng.choices(list(TASK_SHARES), list(TASK_SHARES.values()))[0]
    return TASKS[name].draw(rng, held_out=False)


def turn(role: str, content: str) -> str:
    return HEADERS[role] + content + END


def system_message(rng: random.Random) -> str:
    words = " ".join(rng.choices(WORDS, k=rng.randint(1, 4))).capitalize() + rng.choice(("", ".", "!"))
    return rng.choice(SYSTEM_MESSAGES) if rng.random() < 0.4 else words


def _history(rng: random.Random) -> str:
    """What precedes the last user turn: mostly nothing, else a system message, earlier exchanges, or both."""
    text = ""
    if rng.random() < 0.1:
        text += turn("system", system_message(rng))
    for _ in range(rng.choices((0, 1, 2), (80, 14, 6))[0]):
        earlier = _problem(rng)
        text += turn("user", earlier.prompt) + turn("assistant", earlier.solution)
    return text
