"""Runs requests at the engine's speed, and plays their steps back at the viewer's."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from typing import Any

from unmask.decoders.hybrid import Hybrid
from unmask.engine.output.records import CompletionOutput, RequestOutput
from unmask.entrypoints.async_llm import AsyncLLM, EngineDeadError
from unmask.errors import ParameterError
from unmask.playground.settings import Typed, read_settings
from unmask.reasoning import boxed_answer
from unmask.sampler.params import SamplingParams

EXPORT_VERSION = 1
FRAME_SECONDS = 0.05  # between frames, without slow motion

Models = Mapping[str, AsyncLLM]


@dataclass(frozen=True, slots=True)
class Frame:
    """One request, as of one step."""

    model: str
    question: str
    messages: Sequence[Mapping[str, str]] | None  # None continues the question, with no chat template
    settings: Typed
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
        answer = self.answer
        return {
            "version": EXPORT_VERSION,
            "model": self.model,
            "messages": self.messages,
            "prompt": self.output.prompt,
            "settings": self.params.given(),
            "thoughts": [asdict(thought) for thought in answer.thoughts],
            "thinking_ended_itself": answer.thinking_ended_itself,
            "text": answer.text,
            "boxed_answer": boxed_answer(answer.text),
            "finish_reason": answer.finish_reason,
            "token_ids": answer.token_ids,
            "commit_steps": answer.commit_steps,
            "forwards": answer.forwards,
            "phases": {name: asdict(phase) for name, phase in answer.phases.items()},
        }


async def play(models: Models, frames: Sequence[Frame], delay: float) -> AsyncGenerator[list[Frame], None]:
    """Starts the requests together. With a delay it yields every step, else the newest. Closing it aborts them."""
    shown = list(frames)
    queues: list[asyncio.Queue[Frame]] = [asyncio.Queue() for _ in frames]
    recorders = [
        asyncio.create_task(_record(models, frame, queue)) for frame, queue in zip(frames, queues, strict=True)
    ]
    try:
        while True:
            for side, queue in enumerate(queues):
                if not shown[side].done:
                    shown[side] = await queue.get()
                while not delay and not queue.empty():
                    shown[side] = queue.get_nowait()
            yield list(shown)
            if all(frame.done for frame in shown):
                return
            await asyncio.sleep(delay or FRAME_SECONDS)
    finally:
        for recorder in recorders:
            recorder.cancel()


async def _record(models: Models, frame: Frame, queue: asyncio.Queue[Frame]) -> None:
    """Queues each step at once, since the engine buffers only a few for a slow reader. The last frame is done."""
    llm = models[frame.model]
    try:
        if not frame.question.strip():
            raise ParameterError("prompt", "the prompt is empty")
        params = read_settings(SamplingParams, frame.settings)
        chat = None if frame.messages is None else await asyncio.to_thread(llm.prompts.chat, frame.messages)
        frame = replace(
            frame,
            params=llm.engine.input_processor.resolve(params, chat),
            thinks_in_blocks=isinstance(llm.engine.scheme, Hybrid),
        )
        async with aclosing(llm.generate(chat or frame.question, params, report="drafts")) as outputs:
            async for output in outputs:
                queue.put_nowait(replace(frame, output=output, error=output.outputs[0].error))
    except (ParameterError, EngineDeadError) as error:
        queue.put_nowait(replace(frame, error=str(error)))
    except Exception as error:  # the viewer must not wait for ever; the loop logs the cause
        queue.put_nowait(replace(frame, error=f"the request failed with {type(error).__name__}; the log has the cause"))
        raise
