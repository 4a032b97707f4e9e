"""Work that takes several rounds of requests, written as a generator so that any front end can run it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from unmask.engine.output.records import RequestOutput
from unmask.engine.parent_request import ParentRequest

# It yields each round's requests, is sent their outputs in order, and returns its result.
Rounds = Generator[list[ParentRequest], list[RequestOutput], dict[str, Any]]


def resume(rounds: Rounds, outputs: list[RequestOutput] | None = None) -> list[ParentRequest] | dict[str, Any]:
    """The next round's requests, or the result. The first call takes no outputs."""
    try:
        return next(rounds) if outputs is None else rounds.send(outputs)
    except StopIteration as end:
        return end.value


async def run_rounds(
    rounds: Rounds, submit: Callable[[list[ParentRequest]], AsyncIterator[tuple[int, RequestOutput]]]
) -> dict[str, Any]:
    """Runs them from an event loop. `submit` starts a round, and gives each output with its request's number."""
    state = await asyncio.to_thread(resume, rounds)
    while isinstance(state, list):
        finished = {number: output async for number, output in submit(state)}
        state = await asyncio.to_thread(resume, rounds, [finished[number] for number in range(len(state))])
    return state
