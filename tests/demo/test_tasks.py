"""The demo's tasks: what they ask, what they accept, and what training may see."""

import itertools
import random
import re

import pytest

from unmask.demo.tasks import MAX_UNSEEN, TASKS, Problem

every_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)

FORMATS = {
    "sort": r"sort \d( \d){1,7}",
    "reverse": r"reverse [a-z]{2,10}",
    "upper": r"upper [a-z]{2,10}",
    "shuffle": r"shuffle \d( \d){2,5}",
    "split": r"split [1-9]( [1-9]){1,3}",
}


@every_task
def test_the_most_unseen_problems_are_distinct_well_formed_and_solved(task):
    problems = task.unseen(MAX_UNSEEN)
    assert len({problem.prompt for problem in problems}) == MAX_UNSEEN
    assert all(re.fullmatch(FORMATS[task.name], problem.prompt) for problem in problems)
    assert all(problem.check(problem.solution) for problem in problems)


@every_task
def test_training_never_draws_an_unseen_prompt(task):
    rng = random.Random(0)
    seen = {task.draw(rng, held_out=False).prompt for _ in range(3000)}
    assert seen.isdisjoint(problem.prompt for problem in task.unseen(300))


@every_task
def test_the_seed_alone_decides_the_unseen_problems(task):
    assert task.unseen(20, seed=1) == task.unseen(30, seed=1)[:20]
    assert task.unseen(20, seed=1) != task.unseen(20, seed=2)


@every_task
def test_an_empty_cut_or_padded_answer_is_wrong(task):
    for problem in task.unseen(50):
        right = problem.solution
        assert not any(map(problem.check, ["", right[:-1], right + right[-1], f" {right}", f"{right}\n"]))


@pytest.mark.parametrize(
    ("name", "prompt", "solution"),
    [
        ("sort", "sort 7 3 9 1", "1 3 7 9"),
        ("reverse", "reverse planet", "tenalp"),
    ],
)
def test_the_documented_examples_are_held_out(name, prompt, solution):
    assert Problem(TASKS[name], prompt, solution).held_out


def test_fixed_answers_are_what_the_prompt_asks_for():
    for problem in TASKS["sort"].unseen(100):
        assert problem.solution == " ".join(digit for digit in "0123456789" for _ in range(problem.prompt.count(digit)))
    for problem in TASKS["reverse"].unseen(100):
        assert list(reversed(problem.solution)) == list(problem.prompt.split()[1])
    for problem in TASKS["upper"].unseen(100):
        assert problem.solution.isupper()
        assert problem.solution.lower() == problem.prompt.split()[1]


def test_a_shuffle_is_any_order_of_the_same_digits():
    problem = Problem(TASKS["shuffle"], "shuffle 1 2 3", "2 1 3")
    answers = map(" ".join, itertools.product("1234", repeat=3))
    assert set(filter(problem.check, answers)) == {"1 2 3", "1 3 2", "2 1 3", "2 3 1", "3 1 2", "3 2 1"}


def test_a_split_reaches_each_total_in_order():
    problem = Problem(TASKS["split"], "split 2 1", "1+1 0+1")
    answers = ("{}+{} {}+{}".format(*digits) for digits in itertools.product("0123x", repeat=4))
    right = {f"{two} {one}" for two in ("0+2", "1+1", "2+0") for one in ("0+1", "1+0")}
    assert set(filter(problem.check, answers)) == right


@pytest.mark.parametrize("count", [-1, MAX_UNSEEN + 1])
def test_a_count_out_of_range_is_refused(count):
    with pytest.raises(ValueError, match="count must be between"):
        TASKS["split"].unseen(count)
