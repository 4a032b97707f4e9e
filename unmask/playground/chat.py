"""The chat tab. The browser holds the turns that succeeded and sends them with each message; the server holds none.

A stored chat is JSON Lines, with a finished turn on each. The browser only joins lines and never parses them. So
JavaScript cannot round a large seed, and a damaged line loses only its own turn.
"""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal

import gradio as gr
from pydantic import BaseModel, ValidationError

from unmask.engine.output.records import CompletionOutput
from unmask.errors import ParameterError
from unmask.playground import views
from unmask.playground.controls import PRIVATE, RunButtons, Values, decoding_panel, html_box, model_picker, slow_motion
from unmask.playground.playback import OF_THE_ANSWER, Export, Frame, Models, play, tidy
from unmask.playground.settings import kept
from unmask.reasoning import Ledger

_KEEP_LAST = (
    "How many of the newest messages the model sees, in whole exchanges: 1 is your new message alone, 3 adds the last "
    "exchange, and 5 the last two. Of older turns it sees only the ledger's notes. 0 is all."
)


class ChatTab:
    def __init__(self, models: Models) -> None:
        # These three only carry text between browser.js and the server.
        self._stored, sent, finished = (gr.Textbox(visible=False) for _ in range(3))
        with gr.Row():
            with gr.Column(scale=2, elem_classes="stage"):
                with gr.Column(elem_classes="transcript"), gr.Column():
                    self._past = html_box(js_on_load="playground.onChatElsewhere(() => trigger('input'))")
                    live = html_box()
                message = gr.Textbox(label="Message", max_lines=12, elem_id=kept("chat", "message"))
                buttons = RunButtons("chat", "Send")
                html_box(views.still_answering())
            with gr.Column(scale=1, min_width=300):
                model = model_picker(models, "chat")
                delay = slow_motion("chat")
                panel = decoding_panel("chat")
                with gr.Accordion("Conversation", open=False):
                    system = gr.Textbox(label="System message", elem_id=kept("chat", "system"))
                    self._keep_last = gr.Number(
                        0, precision=0, label="keep_last", info=_KEEP_LAST, elem_id=kept("chat", "keep_last")
                    )
                clear = gr.Button("Clear the chat", elem_classes="clear-chat")
                self._notes = html_box(views.ledger(Ledger()))

        async def send(values: Values) -> AsyncIterator[dict[Any, Any]]:
            stored, question = values[self._stored], tidy(values[sent], values[model], templated=True)
            ledger = _ledger(read_turns(stored)[0], values[system], values[self._keep_last] or 0)
            frame = Frame(values[model], question, None, panel.typed(values))
            try:
                frame = replace(frame, messages=ledger.messages(question))
            except ParameterError as error:
                yield {live: _unchanged(frame, str(error))}
                return
            yield {live: views.card(frame)}
            async with aclosing(play(models, [frame], values[delay])) as steps:
                async for (frame,) in steps:
                    if not frame.done:
                        yield {live: views.card(frame)}
            if problem := frame.error or _overflow(frame, models[frame.model].engine.model.context):
                yield {live: _unchanged(frame, problem)}
                return
            line = write_turn(frame)
            yield {finished: line, self._past: views.transcript(*read_turns(f"{stored}\n{line}")), live: ""}

        inputs = {self._stored, model, delay, system, self._keep_last, sent, *panel.inputs}
        opening = f"(message) => playground.openTurn('{message.elem_id}', message)"
        opened = buttons.pressed(message).then(None, message, [self._stored, sent, message], js=opening, **PRIVATE)
        sending = opened.then(send, inputs, [finished, self._past, live], **PRIVATE)
        close = f"(...values) => playground.closeTurn('{message.elem_id}', ...values)"
        for ended in (sending.then, sending.failure):
            closed = ended(None, [finished, live, message], [finished, live, message], js=close, **PRIVATE)
            self.redraw_on(closed.then)
        buttons.stop.click(None, cancels=sending, **PRIVATE)
        cleared = clear.click(None, None, live, js="() => playground.clearChat()", cancels=sending, **PRIVATE)
        for trigger in (cleared.then, self._keep_last.change, self._past.input):
            self.redraw_on(trigger)

    def redraw_on(self, trigger: Any) -> None:
        """Draws the transcript and the ledger from what the browser has stored."""
        read = "(_, keepLast) => [playground.chat(), keepLast]"
        inputs, outputs = [self._stored, self._keep_last], [self._past, self._notes]
        trigger(_draw, inputs, outputs, js=read, trigger_mode="always_last", **PRIVATE)


def _draw(stored: str, keep_last: int | None) -> tuple[str, str]:
    turns, unread = read_turns(stored)
    return views.transcript(turns, unread), views.ledger(_ledger(turns, None, max(keep_last or 0, 0)))


def _ledger(turns: Sequence["StoredTurn"], system: str | None, keep_last: int) -> Ledger:
    ledger = Ledger(system or None, keep_last)
    for turn in turns:
        ledger.record(turn.question, turn.answer)
    return ledger


def _overflow(frame: Frame, context: int) -> str | None:
    """A message if the answer was cut by the end of the context, although its prompt fitted."""
    assert frame.output and frame.answer
    length = len(frame.output.prompt_token_ids) + len(frame.answer.token_ids)
    if frame.answer.finish_reason == "length" and length >= context:
        return f"This model's maximum context length is {context} tokens, and the answer ran into it"
    return None


def _unchanged(frame: Frame, problem: str) -> str:
    """A card for a failed turn. It repeats the message, since the text box may hold the next one by now."""
    return views.card(replace(frame, output=None, error=f"{problem}. The chat is as it was."))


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
        stored = {name: getattr(self.export, name) for name in OF_THE_ANSWER}
        return CompletionOutput(0, reasoning=self.reasoning, **stored)


def write_turn(frame: Frame) -> str:
    assert frame.answer
    asked = {"version": 1, "question": frame.question, "settings": frame.settings}
    answered = {"reasoning": frame.answer.reasoning, "thinks_in_blocks": frame.thinks_in_blocks}
    return json.dumps(asked | answered | {"export": frame.export()}, ensure_ascii=False, separators=(",", ":"))


def read_turns(stored: str) -> tuple[list[StoredTurn], list[str]]:
    """The turns, and the lines that are damaged or of another version."""
    turns, unread = [], []
    for line in filter(None, stored.split("\n")):
        try:
            turns.append(StoredTurn.model_validate_json(line))
        except ValidationError:
            unread.append(line)
    return turns, unread
