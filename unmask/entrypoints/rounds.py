"""Drives work that takes several rounds of requests, such as a decision, a score or a row of a batch file."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Executor
from typing import Any, Generic, TypeVar

from unmask.engine.engine import Engine
from unmask.engine.output.records import RequestOutput
from unmask.engine.request import ParentRequest, Rounds

# Starts a round, and gives each output with its request's number.
Submit = Callable[[list[ParentRequest]], AsyncIterator[tuple[int, RequestOutput]]]


class Work:
    """One generator of rounds, and how far it has got."""

    result: Any  # once it is done

    def __init__(self, rounds: Rounds) -> None:
        self.requests: list[ParentRequest] = []  # of the current round
        self.outputs: dict[str, RequestOutput] = {}  # of those that have finished, by request id
        self.done = False
        self._rounds = rounds

    def next_round(self) -> None:
        """Gives the generator the last round's outputs, and takes its next requests or its result. Any thread may."""
        outputs, self.outputs = [self.outputs[request.id] for request in self.requests], {}
        try:
            self.requests = self._rounds.send(outputs) if outputs else next(self._rounds)
        except StopIteration as end:
            self.requests, self.result, self.done = [], end.value, True


W = TypeVar("W", bound=Work)


class RoundDriver(Generic[W]):
    """Runs many works in one engine's batch. Each starts its next round as soon as its last one has finished."""

    def __init__(self, engine: Engine) -> None:
        self.running: dict[str, W] = {}  # by the id of each unfinished request
        self._engine = engine

    def submit(self, work: W) -> None:
        """Adds the requests that `work.next_round` has taken to the engine."""
        for request in work.requests:
            self._engine.add(request, caller=self)
            self.running[request.id] = work

    def step(self) -> list[W]:
        """Steps the engine once, and returns the works that are now done."""
        done = []
        for output in self._engine.step():
            work = self.running.pop(output.request_id)
            work.outputs[output.request_id] = output
            if len(work.outputs) == len(work.requests):
                work.next_round()
                self.submit(work)
                done += [work] if work.done else []
        return done


def run_all(engine: Engine, generators: Iterable[Rounds]) -> list[Any]:
    """Runs them together, and returns their results. No request starts until all the first rounds are ready."""
    driver, works = RoundDriver[Work](engine), [Work(rounds) for rounds in generators]
    for work in works:
        work.next_round()
    try:
        for work in works:
            driver.submit(work)
        while driver.running:
            driver.step()
    finally:  # After an error or Ctrl-C, nothing stays in the engine.
        for work in works:
            for request in work.requests:
                engine.abort(request.id)
    return [work.result for work in works]


async def run_work(work: Work, submit: Submit, pool: Executor | None = None) -> Any:
    """Runs it from an event loop, and returns its result. `pool`, or else the loop's own, prepares its rounds."""
    while True:
        await asyncio.get_running_loop().run_in_executor(pool, work.next_round)
        if work.done:
            return work.result
        work.outputs = {output.request_id: output async for _, output in submit(work.requests)}
