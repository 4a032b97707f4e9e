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
FRAME_SECONDS = 0.05  # between pictures, without slow motion

Models = Mapping[str, AsyncLLM]


@dataclass(frozen=True, slots=True)
class Take:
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


async def play(models: Models, takes: Sequence[Take], delay: float) -> AsyncGenerator[list[Take], None]:
    """Starts the requests together. With a delay it yields every step, else the newest. Closing it aborts them."""
    shown = list(takes)
    reels: list[asyncio.Queue[Take]] = [asyncio.Queue() for _ in takes]
    recorders = [asyncio.create_task(_record(models, take, reel)) for take, reel in zip(takes, reels, strict=True)]
    try:
        while True:
            for side, reel in enumerate(reels):
                if not shown[side].done:
                    shown[side] = await reel.get()
                while not delay and not reel.empty():
                    shown[side] = reel.get_nowait()
            yield list(shown)
            if all(take.done for take in shown):
                return
            await asyncio.sleep(delay or FRAME_SECONDS)
    finally:
        for recorder in recorders:
            recorder.cancel()


async def _record(models: Models, take: Take, reel: asyncio.Queue[Take]) -> None:
    """Reads each step as it comes, since the engine keeps only so many for a slow reader. The last take is done."""
    llm = models[take.model]
    try:
        if not take.question.strip():
            raise ParameterError("prompt", "the prompt is empty")
        params = read_settings(SamplingParams, take.settings)
        take = replace(
            take,
            params=llm.engine.input_processor.resolve(params),
            thinks_in_blocks=isinstance(llm.engine.scheme, Hybrid),
        )
        prompt = take.question if take.messages is None else await asyncio.to_thread(llm.prompts.chat, take.messages)
        async with aclosing(llm.generate(prompt, params, report="drafts")) as outputs:
            async for output in outputs:
                reel.put_nowait(replace(take, output=output, error=output.outputs[0].error))
    except (ParameterError, EngineDeadError) as error:
        reel.put_nowait(replace(take, error=str(error)))
    except Exception as error:  # the viewer must not wait for ever; the loop logs the cause
        reel.put_nowait(replace(take, error=f"the request failed with {type(error).__name__}; the log has the cause"))
        raise
