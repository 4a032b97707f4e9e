"""The task of the model `demo-reasoning`: chains of digits, their worked steps, and which ones training may see."""

import hashlib
import math
import random
import re
from dataclasses import dataclass

MAX_OPERATIONS = 5
MAX_VALUE = 30  # no product or running total is above this, or below 0
MAX_UNSEEN = 2000
EXAMPLES = ("7+5-3*2", "4*6-9+2*3-8")  # held out whatever their hash, since the docs show them


@dataclass(frozen=True)
class Problem:
    prompt: str  # such as 7+5-3*2
    steps: tuple[str, ...]  # such as 7+5=12 and 12-3*2=12-6=6
    value: int

    def check(self, answer: str) -> bool:
        """Whether `answer` ends with the value in a box."""
        return answer.endswith(f"\\boxed{{{self.value}}}")

    @property
    def held_out(self) -> bool:
        """True for about one chain in ten, which training never sees, however it is spaced or worded."""
        return self.prompt in EXAMPLES or hashlib.sha256(self.prompt.encode()).digest()[0] % 10 == 0


def work_out(chain: str) -> Problem | None:
    """One step for each term, from the left. None if a value on the way is out of range."""
    total, steps = 0, []
    for sign, term in re.findall(r"([+-]?)([^+-]+)", chain):
        amount = math.prod(map(int, term.split("*")))
        before = f"{total}{sign}" if sign else ""
        total += -amount if sign == "-" else amount
        if amount > MAX_VALUE or not 0 <= total <= MAX_VALUE:
            return None
        forms = dict.fromkeys([f"{before}{term}", f"{before}{amount}", str(total)])
        if len(forms) > 1:
            steps.append("=".join(forms))
    return Problem(chain, tuple(steps), total)


def draw(rng: random.Random, *, held_out: bool) -> Problem:
    """A random problem from one side of the split. A product has two factors."""
    operations = rng.choices(range(1, MAX_OPERATIONS + 1), (1, 3, 4, 5, 6))[0]
    while True:
        operators = rng.choices("+-*", (3, 3, 4), k=operations)
        # Half of the chains repeat a few digits, so that a step cannot be found by its digits alone.
        digits = rng.choices("123456789", k=3) if rng.random() < 0.5 else list("123456789")
        chain = rng.choice(digits) + "".join(operator + rng.choice(digits) for operator in operators)
        if "**" not in "".join(operators) and (problem := work_out(chain)) and problem.held_out == held_out:
            return problem


def unseen(count: int, seed: int = 0) -> list[Problem]:
    """`count` distinct held-out problems. A larger count extends the same list."""
    if not 0 <= count <= MAX_UNSEEN:
        raise ValueError(f"count must be between 0 and {MAX_UNSEEN}, got {count}")
    rng = random.Random(seed)
    problems: dict[Problem, None] = {}
    while len(problems) < count:
        problems[draw(rng, held_out=True)] = None
    return list(problems)
