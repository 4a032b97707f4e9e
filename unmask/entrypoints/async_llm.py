"""The online API: requests join and leave the running batch at any step."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, Self, get_args

from unmask.config.engine import EngineConfig
from unmask.config.options import construct
from unmask.config.sampling import SamplingParams
from unmask.engine.inputs.prompts import PromptInput
from unmask.engine.output.records import EngineStats, RequestOutput
from unmask.engine.request import OutputKind, ParentRequest, Rounds
from unmask.engine.weights import Tag
from unmask.entrypoints.arguments import Params, PromptType, listed, plain_prompt, scoring_rounds
from unmask.entrypoints.engine_thread import EngineThread, Outputs
from unmask.entrypoints.rounds import Work, run_work
from unmask.errors import ParameterError
from unmask.models.loading.new_weights import WeightSource, collect


class AsyncLLM:
    """Takes the fields of `EngineConfig` as keywords, and returns once the model is loaded.

    The engine runs on its own thread until `close`. Any number of tasks and event loops may share it.
    """

    def __init__(self, model: str | os.PathLike[str] = "demo", **options: Any) -> None:
        config = construct(EngineConfig, {"model": model, **options})
        self._thread = EngineThread(config)
        # Under a seed, equal requests draw in the order in which they are prepared, so that must be the calls' order.
        self._preparer = None if config.seed is None else ThreadPoolExecutor(1, "unmask-prepare")
        self.engine = self._thread.engine  # only its own thread may step it
        self.inputs = self.engine.input_processor
        self.prompts = self.inputs.prompts
        self._starting: dict[str | None, bool] = {}  # requests that the engine has yet to get: whether each is aborted
        if self.engine.tokenizer:  # This holds the GIL, so at the first grammar it would pause every running request.
            self.inputs.grammars.vocabulary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        report: OutputKind = "text",
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output so far, as often as `report` says. Cancelling or closing it aborts the request.

        For a conversation, pass `llm.prompts.chat(messages)`.
        """
        if report not in get_args(OutputKind):
            raise ParameterError("report", f"report must be one of {get_args(OutputKind)}; got {report!r}")

        def prepare() -> ParentRequest:
            plain = plain_prompt(self.prompts, listed(prompt))
            return self.inputs.prepare(plain, sampling_params, request_id, report)

        self._starting[request_id] = False
        try:
            parent = await asyncio.get_running_loop().run_in_executor(self._preparer, prepare)
            outputs = self.submit([parent])
        finally:
            aborted = self._starting.pop(request_id, False)
        with outputs:
            if aborted:
                self.abort(parent.id)
            async for _, output in outputs:
                yield output

    async def score(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        continuations: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        samples: int = 128,
    ) -> list[float]:
        """The log-likelihood of each continuation after its prompt, as `LLM.score` gives it."""
        prepare = partial(scoring_rounds, self.inputs, prompts, continuations, sampling_params, samples)
        return await self.run_rounds(await asyncio.get_running_loop().run_in_executor(self._preparer, prepare))

    async def run_rounds(self, rounds: Rounds) -> Any:
        """Runs work of several rounds, such as `unmask.decisions.decide`, and returns its result."""
        with self.holding_weights() as hold, ExitStack() as running:
            return await run_work(Work(rounds), lambda parents: running.enter_context(self.submit(parents, hold)))

    def submit(self, generations: Sequence[ParentRequest], hold: object = None) -> Outputs:
        """Starts requests from `inputs.prepare`. Use the result in a `with` block."""
        return self._thread.submit(generations, hold=hold)

    def holding_weights(self) -> AbstractContextManager[object]:
        """Gives a `hold` for `submit`. All that is submitted with it inside the block runs on the same weights."""
        return self._thread.holding()

    async def update_weights(self, source: WeightSource, weight_version: str | None = None) -> str:
        """As `LLM.update_weights`. Earlier requests finish on the old weights, and later ones wait for the new."""
        new = await asyncio.to_thread(collect, source)
        return await self._thread.change(partial(self.engine.weights.update, new, weight_version))

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`, once the earlier requests have finished."""
        await self._thread.change(partial(self.engine.weights.sleep, level))

    async def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        await self._thread.change(partial(self.engine.weights.wake_up, tags))

    async def is_sleeping(self) -> bool:
        return self.engine.weights.is_sleeping

    async def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, once the earlier requests have finished and let go of their pages."""
        await self._thread.change(self.engine.reset_prefix_cache)

    def abort(self, request_id: str) -> None:
        """Frees a request's pages before the next step. Its last output has the finish reason "abort"."""
        if request_id in self._starting:
            self._starting[request_id] = True
        self._thread.abort(request_id)

    def freeze_heap(self) -> None:
        """Makes garbage collections quick until `close`: they skip, and so never free, the objects that exist now."""
        self._thread.freeze_heap()

    def stats(self) -> EngineStats:
        return self._thread.stats

    @property
    def failure(self) -> str | None:
        """Why the engine takes no more requests, if so."""
        return self._thread.failure

    def close(self) -> None:
        """Waits for the step in progress. Unfinished requests get an `EngineDeadError`."""
        self._thread.close()
