"""Scores continuations: batches the forwards of their likelihoods through the scheduler and the prefix cache."""

from collections.abc import Sequence
from itertools import islice
from math import fsum

import numpy as np

from unmask.decoders.likelihood import Likelihood, Term
from unmask.engine.inputs.processor import InputProcessor
from unmask.engine.worker.runner import Runner
from unmask.scheduler.request import Request
from unmask.scheduler.scheduler import Scheduler


def score(
    likelihoods: Sequence[Likelihood], samples: int, inputs: InputProcessor, scheduler: Scheduler, runner: Runner
) -> list[float]:
    """The scheduler must be idle. Terms are made as there is room for them, since there can be millions."""
    to_come = ((number, term) for number, each in enumerate(likelihoods) for term in each.terms(samples))
    live: dict[Request, tuple[int, Term]] = {}
    values: list[list[float]] = [[] for _ in likelihoods]
    try:
        while True:
            for number, term in islice(to_come, scheduler.max_requests - len(live)):
                live[request := inputs.to_schedule(term.rows)] = number, term
                scheduler.add(request)
            if not live:
                return list(map(fsum, values))  # in any order the sum is the same
            for request, logprob in _step(live, scheduler, runner).items():
                number, term = live.pop(request)
                values[number].append(term.weight * logprob)
                scheduler.remove(request)
    finally:
        for request in live:
            scheduler.remove(request)


def _step(live: dict[Request, tuple[int, Term]], scheduler: Scheduler, runner: Runner) -> dict[Request, float]:
    """One forward. For each term that it finishes, the sum of its targets' log-probabilities."""
    scheduled = scheduler.schedule()
    hidden, first_row = runner.forward(scheduled), 0
    finished: dict[Request, Term] = {}
    rows: list[int] = []
    for entry in scheduled:
        scheduler.complete(entry)
        if entry.whole and not entry.request.follows:
            term = finished[entry.request] = live[entry.request][1]
            origin = first_row - entry.start - term.rows.request.shift
            rows += [origin + position for position in term.rows.generated]
        first_row += entry.end - entry.start
    targets = [token for term in finished.values() for token in term.targets]
    scores = iter(runner.head.score(hidden, np.array(rows), targets, 0) if rows else ())
    return {
        request: fsum(each.logprob for each in islice(scores, len(term.targets))) for request, term in finished.items()
    }
