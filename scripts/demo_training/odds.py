"""Exact training targets for the tasks with many right answers.

One drawn answer is a noisy target, and that noise drowns what the model has to learn: which characters are still
possible. Averaging over every answer that fits the shown characters has the same expectation without the noise.
"""

import functools
import itertools

import numpy as np

from unmask.demo.tasks import Problem

ZERO = ord("0")


def right_characters(problem: Problem, masked: np.ndarray, blocks: np.ndarray) -> list[dict[str, float]]:
    """Each position's distribution, given the solution's earlier blocks and the unmasked part of its own block."""
    solution = np.frombuffer(problem.solution.encode(), dtype=np.uint8)
    answers = {"shuffle": _shuffles, "split": _splits}[problem.task.name](solution)  # [answers, length]
    odds = [{character: 1.0} for character in problem.solution]
    for block in np.unique(blocks[masked]):
        known = (blocks < block) | ((blocks == block) & ~masked)
        fitting = answers[(answers[:, known] == solution[known]).all(axis=1)]
        for index in np.flatnonzero(masked & (blocks == block)):
            shares = np.bincount(fitting[:, index]) / len(fitting)
            odds[index] = {chr(code): shares[code] for code in np.flatnonzero(shares)}
    return odds


def _shuffles(solution: np.ndarray) -> np.ndarray:
    digits = solution[::2]
    orders = _orders(len(digits))
    answers = np.tile(solution, (len(orders), 1))
    answers[:, ::2] = digits[orders]
    return answers


def _splits(solution: np.ndarray) -> np.ndarray:
    totals = (solution[::4] - ZERO) + (solution[2::4] - ZERO)
    firsts = np.indices(totals + 1).reshape(len(totals), -1).T
    answers = np.tile(solution, (len(firsts), 1))
    answers[:, ::4], answers[:, 2::4] = ZERO + firsts, ZERO + totals - firsts
    return answers


@functools.cache
def _orders(length: int) -> np.ndarray:
    return np.array(list(itertools.permutations(range(length))))
