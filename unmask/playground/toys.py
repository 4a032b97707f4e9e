"""What the page knows of the built-in models: what each can be asked, and whether it answered rightly."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from unmask.demo import arithmetic
from unmask.demo.tasks import TASKS, Problem
from unmask.reasoning import boxed_answer


@dataclass(frozen=True, slots=True)
class Toy:
    """A built-in model."""

    about: str
    examples: tuple[str, ...]
    is_right: Callable[[str, str], bool | None]  # of a prompt and its answer; None if the prompt is not of its tasks
    is_hasty: bool = False  # it often fills a whole block in one step, which leaves little to watch


def _check_arithmetic(prompt: str, answer: str) -> bool | None:
    chain = re.sub(r"^What is|\?$|\s", "", prompt.strip())
    if not re.fullmatch(rf"[1-9]([-+*][1-9]){{1,{arithmetic.MAX_OPERATIONS}}}", chain):
        return None
    problem = arithmetic.work_out(chain)
    if problem is None:
        return None
    working = re.fullmatch(r"(?:Steps)?: .*=(\d+)\.", answer)  # with thinking off, it writes this and no box
    return (working[1] if working else boxed_answer(answer)) == str(problem.value)


def _check_task(prompt: str, answer: str) -> bool | None:
    words = prompt.split()
    if not re.fullmatch(r"(sort|shuffle|split)( [0-9])+|(reverse|upper) [a-z]+", asked := " ".join(words)):
        return None
    name, *rest = words
    solutions = {"sort": " ".join(sorted(rest)), "reverse": rest[0][::-1], "upper": rest[0].upper()}
    return Problem(TASKS[name], asked, solutions.get(name, "")).check(answer)  # the other tasks need no solution


TOYS = {
    "demo-reasoning": Toy(
        "works out up to six digits joined by +, - and *, while every total stays from 0 to 30",
        ("4*6-9+2*3-8", "7+5-3*2"),
        _check_arithmetic,
    ),
    "demo": Toy(
        "can sort, shuffle or split a few digits, and reverse or upper a word of up to ten small letters",
        ("sort 7 3 9 1", "reverse planet", "upper planet", "shuffle 7 3 9 1", "split 7 4"),
        _check_task,
        is_hasty=True,
    ),
}


def toy_for(prompt: str) -> str | None:
    """The name of the toy that knows this task, if one does."""
    return next((name for name, toy in TOYS.items() if toy.is_right(prompt, "") is not None), None)
