"""A chat as the browser stores it: JSON Lines, with a finished turn on each.

The browser only joins lines and never parses them. So JavaScript cannot round a large seed, and a damaged line loses
only its own turn.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from unmask.engine.output.records import CompletionOutput, FinishReason, Phase, Thought
from unmask.playground.playback import Frame


class Export(BaseModel):
    """What `Frame.export` gives."""

    version: Literal[1]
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


class StoredTurn(BaseModel):
    """An export, and what else a card shows."""

    version: Literal[1]
    question: str
    settings: dict[str, str]  # as they were typed
    reasoning: str | None
    thinks_in_blocks: bool
    export: Export

    @property
    def answer(self) -> CompletionOutput:
        export = self.export
        return CompletionOutput(
            0,
            export.text,
            export.token_ids,
            export.finish_reason,
            export.commit_steps,
            forwards=export.forwards,
            reasoning=self.reasoning,
            thoughts=export.thoughts,
            thinking_ended_itself=export.thinking_ended_itself,
            phases=export.phases,
        )


def write_turn(frame: Frame) -> str:
    assert frame.answer
    turn = {
        "version": 1,
        "question": frame.question,
        "settings": frame.settings,
        "reasoning": frame.answer.reasoning,
        "thinks_in_blocks": frame.thinks_in_blocks,
        "export": frame.export(),
    }
    return json.dumps(turn, ensure_ascii=False, separators=(",", ":"))


def read_turns(stored: str) -> tuple[list[StoredTurn], list[str]]:
    """The turns, and the lines that are damaged or of another version."""
    turns, unread = [], []
    for line in filter(None, stored.split("\n")):
        try:
            turns.append(StoredTurn.model_validate_json(line))
        except ValidationError:
            unread.append(line)
    return turns, unread
