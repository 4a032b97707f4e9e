"""The tasks of the model `demo`: how to draw a problem, whether training may see it, and how to check an answer."""

import hashlib
import random
import re
import string
from collections.abc import Callable
from dataclasses import dataclass

MAX_UNSEEN = 500  # `split` has only about 700 held-out prompts
EXAMPLES = ("sort 7 3 9 1", "reverse planet")  # held out whatever their hash, since the docs show them

WORDS = re.findall(
    r"\w+",
    """
    an at be do go if in me no of on so to up we add all bee cat cup dog egg fox ice jam key map owl red sea sky sun
    zoo ball bell bird blue book cold deer door fish fizz good hill jazz lamp moon quiz rain seed ship snow tree wolf
    apple bread chair cloud dizzy funny glass green happy hello house lemon level light music ocean paper queen river
    sheep small stone sweet table tiger water world banana bottle bridge butter carrot cheese coffee dinner engine
    forest garden hammer island jungle kitten letter little mirror orange pepper planet puzzle rabbit rocket school
    silver summer window winter yellow address balloon blanket chicken compass dolphin evening giraffe holiday journey
    kitchen library machine morning pattern penguin picture rainbow success teacher village volcano weather alphabet
    baseball birthday building calendar computer daughter elephant football hospital kangaroo language mountain
    notebook parallel question sandwich squirrel sunshine tomorrow treasure umbrella adventure beautiful breakfast
    butterfly chocolate committee crocodile different diffusion furniture happiness important necessary newspaper
    pineapple telescope vegetable waterfall yesterday basketball bookkeeper dictionary everything experiment friendship
    helicopter lighthouse microscope playground strawberry toothbrush understand university watermelon wilderness
    """,
)


@dataclass(frozen=True)
class Problem:
    task: "Task"
    prompt: str
    solution: str  # one right answer; the only one when `task.fixed_answer`

    def check(self, answer: str) -> bool:
        """Whether `answer` is right, to the character: stray whitespace is wrong."""
        if self.task.accepts is None:
            return answer == self.solution
        return self.task.accepts(self.prompt.removeprefix(f"{self.task.name} "), answer)

    @property
    def held_out(self) -> bool:
        """True for about one prompt in ten, which training never sees."""
        return self.prompt in EXAMPLES or int.from_bytes(hashlib.sha256(self.prompt.encode()).digest()[:4]) % 10 == 0


@dataclass(frozen=True)
class Task:
    name: str  # also the first word of the prompt
    pose: Callable[[random.Random], tuple[str, str]]  # draws the rest of the prompt, and a solution
    accepts: Callable[[str, str], bool] | None = None  # judges (rest of the prompt, answer) when many answers are right

    @property
    def fixed_answer(self) -> bool:
        return self.accepts is None

    def draw(self, rng: random.Random, *, held_out: bool) -> Problem:
        """A random problem from one side of the split."""
        while True:
            question, solution = self.pose(rng)
            problem = Problem(self, f"{self.name} {question}", solution)
            if problem.held_out == held_out:
                return problem

    def unseen(self, count: int, seed: int = 0) -> list[Problem]:
        """`count` held-out problems with distinct prompts. A larger count extends the same list."""
        if not 0 <= count <= MAX_UNSEEN:
            raise ValueError(f"count must be between 0 and {MAX_UNSEEN}, got {count}")
        rng = random.Random(f"{self.name} {seed}")
        problems: dict[str, Problem] = {}
        while len(problems) < count:
            problem = self.draw(rng, held_out=True)
            problems.setdefault(problem.prompt, problem)
        return list(problems.values())


def _word(rng: random.Random) -> str:
    """An English word, a slice of several run together, or random letters of which some are doubled."""
    length, kind = rng.randint(2, 10), rng.random()
    if kind < 0.1:
        return rng.choice([word for word in WORDS if len(word) == length])
    if kind < 0.4:
        letters = "".join(rng.choices(WORDS, k=length))
        start = rng.randint(0, len(letters) - length)
        return letters[start : start + length]
    runs = (letter * 2 if rng.random() < 0.08 else letter for letter in rng.choices(string.ascii_lowercase, k=length))
    return "".join(runs)[:length]


def _sort(rng: random.Random) -> tuple[str, str]:
    digits = rng.choices(string.digits, k=rng.randint(2, 8))
    return " ".join(digits), " ".join(sorted(digits))


def _reverse(rng: random.Random) -> tuple[str, str]:
    word = _word(rng)
    return word, word[::-1]


def _upper(rng: random.Random) -> tuple[str, str]:
    word = _word(rng)
    return word, word.upper()


def _shuffle(rng: random.Random) -> tuple[str, str]:
    digits = rng.sample(string.digits, rng.randint(3, 6))
    return " ".join(digits), " ".join(rng.sample(digits, len(digits)))


def _is_shuffle(digits: str, answer: str) -> bool:
    return sorted(answer.split(" ")) == sorted(digits.split(" "))


def _split(rng: random.Random) -> tuple[str, str]:
    totals = rng.choices(range(1, 10), k=rng.randint(2, 4))
    firsts = [rng.randint(0, total) for total in totals]
    sums = (f"{first}+{total - first}" for first, total in zip(firsts, totals, strict=True))
    return " ".join(map(str, totals)), " ".join(sums)


def _is_split(totals: str, answer: str) -> bool:
    if not re.fullmatch(r"[0-9]\+[0-9]( [0-9]\+[0-9])*", answer):
        return False
    return totals == " ".join(str(int(pair[0]) + int(pair[2])) for pair in answer.split(" "))


TASKS = {
    task.name: task
    for task in (
        Task("sort", _sort),  # sort 7 3 9 1 -> 1 3 7 9
        Task("reverse", _reverse),  # reverse planet -> tenalp
        Task("upper", _upper),  # upper planet -> PLANET
        Task("shuffle", _shuffle, _is_shuffle),  # shuffle 7 3 9 1 -> 9 1 3 7, or any other order
        Task("split", _split, _is_split),  # split 7 4 -> 2+5 3+1, or any other digits that add up to each total
    )
}
