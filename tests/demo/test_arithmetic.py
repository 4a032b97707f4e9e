"""The arithmetic of `demo-reasoning`: what it asks, what it accepts, and what training may see."""

import random
import re

import pytest

from unmask.demo.arithmetic import EXAMPLES, MAX_UNSEEN, draw, unseen, work_out


@pytest.mark.slow
def test_the_most_unseen_problems_are_distinct_chains_of_every_length():
    prompts = {problem.prompt for problem in unseen(MAX_UNSEEN)}
    assert len(prompts) == MAX_UNSEEN
    assert all(re.fullmatch(r"[1-9](\*[1-9])?([+-][1-9](\*[1-9])?)*", prompt) for prompt in prompts)
    assert {len(prompt) // 2 for prompt in prompts} == {1, 2, 3, 4, 5}


def test_every_value_and_step_means_what_it_means_in_python():
    for problem in unseen(300):
        assert problem.value == eval(problem.prompt) == int(problem.steps[-1].split("=")[-1])
        for step in problem.steps:
            assert len(set(map(eval, step.split("=")))) == 1


@pytest.mark.parametrize(
    ("chain", "steps"),
    [
        ("7+5-3*2", ("7+5=12", "12-3*2=12-6=6")),
        ("5*6-9", ("5*6=30", "30-9=21")),
        ("2-2+1*1", ("2-2=0", "0+1*1=0+1=1")),
    ],
)
def test_there_is_a_step_for_each_term(chain, steps):
    assert work_out(chain).steps == steps


@pytest.mark.parametrize("chain", ["3-4+5", "5*6+1-2", "4*8-9"])
def test_a_chain_that_leaves_the_range_on_the_way_is_no_problem(chain):
    assert work_out(chain) is None


def test_training_never_draws_an_unseen_problem():
    rng = random.Random(0)
    assert {draw(rng, held_out=False) for _ in range(3000)}.isdisjoint(unseen(300))


def test_the_documented_examples_are_held_out():
    assert all(work_out(chain).held_out for chain in EXAMPLES)


def test_the_seed_alone_decides_the_unseen_problems():
    assert unseen(20, seed=1) == unseen(30, seed=1)[:20] != unseen(20, seed=2)


def test_only_an_answer_that_ends_with_the_boxed_value_is_right():
    problem = work_out("7+5-3*2")
    assert problem.check(r"The answer is \boxed{6}")
    assert not any(map(problem.check, ["", "6", r"\boxed{18}", r"\boxed{16}", r"\boxed{6", r"\boxed{6} \boxed{7}"]))


@pytest.mark.parametrize("count", [-1, MAX_UNSEEN + 1])
def test_a_count_out_of_range_is_refused(count):
    with pytest.raises(ValueError, match="count must be between"):
        unseen(count)
