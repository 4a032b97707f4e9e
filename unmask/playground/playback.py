"""Runs requests at the engine's speed, and plays their steps back at the viewer's."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from pydantic import BaseModel

from unmask.config.sampling import SamplingParams
from unmask.engine.output.records import CompletionOutput, FinishReason, Phase, RequestOutput, Thought
from unmask.entrypoints.async_llm import AsyncLLM
from unmask.errors import EngineDeadError, ParameterError
from unmask.playground.settings import Typed, read_settings
from unmask.playground.toys import TOYS
from unmask.reasoning import boxed_answer

FRAME_SECONDS = 0.05  # between frames, without slow motion
HEAD_START_SECONDS = 0.3  # a built-in model finishes in this time, before drawing can slow it down

Models = Mapping[str, AsyncLLM]
logger = logging.getLogger(__name__)


class Export(BaseModel):
    """A finished turn, as Export JSON saves it."""

    version: Literal[1, 2]  # Version 1 leaves the stop token out.
    model: str
    messages: list[dict[str, str]] | None
    prompt: str | None
    settings: dict[str, Any]
    thoughts: list[Thought]
    thinking_ended_itself: bool | None
    text: str
    boxed_answer: str | None
    finish_reason: FinishReason
    token_ids: list[int]
    commit_steps: list[int]
    forwards: int
    phases: dict[str, Phase]


OF_THE_ANSWER = Export.model_fields.keys() & {field.name for field in fields(CompletionOutput)}


@dataclass(frozen=True, slots=True)
class Frame:
    """One request as it stood after one step. The page draws it as a card."""

    model: str
    question: str
    messages: Sequence[Mapping[str, str]] | None  # None continues the question, with no chat template
    settings: Typed
    stepwise: bool = False  # asks for one token per step, where the model and its other settings allow that
    params: SamplingParams | None = None  # with the model's defaults filled in
    thinks_in_blocks: bool = False  # rather than between tags
    output: RequestOutput | None = None
    error: str | None = None

    @property
    def answer(self) -> CompletionOutput | None:
        return self.output.outputs[0] if self.output else None

    @property
    def done(self) -> bool:
        return bool(self.error or (self.output and self.output.finished))

    def export(self) -> dict[str, Any]:
        assert self.output and self.answer and self.params
        request: dict[str, Any] = {"model": self.model, "messages": self.messages, "prompt": self.output.prompt}
        answer = {name: getattr(self.answer, name) for name in OF_THE_ANSWER}
        settings, boxed = self.params.given(), boxed_answer(self.answer.text)
        return Export(version=2, settings=settings, boxed_answer=boxed, **request, **answer).model_dump()


def loaded(models: Models, name: str) -> AsyncLLM:
    """The model of that name. A page that was opened before a restart may ask for one that is gone."""
    if name not in models:
        message = f"the playground was restarted without {name}: reload this page to use {', '.join(models)}"
        raise ParameterError("model", message)
    return models[name]


def tidy(question: str, model: str, templated: bool) -> str:
    """Removes stray white space, which cannot be seen on the page and yet changes the answer."""
    if model in TOYS:
        return " ".join(question.split())
    if not templated:  # the model continues from the very last character
        return question
    question = question.rstrip()
    return question if "\n" in question else question.lstrip()  # several lines may be indented code


async def warm_up(models: Models) -> None:
    """Runs each built-in model once, so that the extra cost of a first run does not show as its speed."""
    for name in models.keys() & TOYS.keys():
        async for _ in models[name].generate(TOYS[name].examples[0]):
            pass


async def play(models: Models, frames: Sequence[Frame], delay: float) -> AsyncGenerator[list[Frame], None]:
    """Yields the requests' steps side by side: every step with a delay, else the newest. Closing it aborts them.

    The requests run one after another, so that the time of one holds none of another's work.
    """
    shown = list(frames)
    queues: list[asyncio.Queue[Frame]] = [asyncio.Queue() for _ in frames]
    running = 0  # the side whose turn it is

    async def record_all() -> None:
        nonlocal running
        for running, frame in enumerate(frames):
            await _record(models, frame, queues[running], is_compared=len(frames) > 1)

    recorder = asyncio.create_task(record_all())
    try:
        await asyncio.wait([recorder], timeout=HEAD_START_SECONDS)
        while True:
            for side, queue in enumerate(queues):
                # A side that has steps left to show does not wait for a later side's first one.
                is_due = not queue.empty() or (side == running and all(frame.done for frame in shown[:side]))
                if is_due and not shown[side].done:
                    shown[side] = await queue.get()
                while not delay and not queue.empty():
                    shown[side] = queue.get_nowait()
            yield list(shown)
            if all(frame.done for frame in shown):
                return
            await asyncio.sleep(delay or FRAME_SECONDS)
    finally:
        recorder.cancel()


async def _record(models: Models, frame: Frame, queue: asyncio.Queue[Frame], is_compared: bool) -> None:
    """Runs a request and queues a frame for each step, since the engine keeps only a few for a slow reader."""
    try:
        llm = loaded(models, frame.model)
        if not frame.question.strip():
            raise ParameterError("prompt", "the prompt is empty")
        chat = None if frame.messages is None else await asyncio.to_thread(llm.prompts.chat, frame.messages)
        if frame.stepwise:
            with suppress(ParameterError):  # the model or the other settings may have no use for a threshold
                stepwise = {"threshold": "1", **frame.settings}
                llm.inputs.resolve(read_settings(SamplingParams, stepwise), chat)
                frame = replace(frame, settings=stepwise)
        params = read_settings(SamplingParams, frame.settings)
        frame = replace(
            frame,
            params=llm.inputs.resolve(params, chat),
            thinks_in_blocks=llm.engine.scheme.thinks_in_blocks,
        )
        if is_compared and params.cache_salt is None:  # or the second side would find its prompt in the cache
            params = replace(params, cache_salt=uuid.uuid4().hex)
        async with aclosing(llm.generate(chat or frame.question, params, report="drafts")) as outputs:
            async for output in outputs:
                queue.put_nowait(replace(frame, output=output, error=output.outputs[0].error))
    except ParameterError as error:
        # The setting may have been typed long ago, for another model, and its panel is folded.
        where = ". Change it under Decoding settings" if error.param in frame.settings else ""
        queue.put_nowait(replace(frame, error=f"{error}{where}"))
    except EngineDeadError as error:
        queue.put_nowait(replace(frame, error=str(error)))
    except Exception as error:  # the viewer must not wait for ever
        logger.exception("a request of the playground failed")
        queue.put_nowait(replace(frame, error=f"the request failed with {type(error).__name__}; the log has the cause"))
