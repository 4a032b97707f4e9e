"""The chat tab. A visitor's history holds the last frame of each turn that succeeded."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import gradio as gr

from unmask.errors import ParameterError
from unmask.playground import views
from unmask.playground.controls import PRIVATE, RunControls, Values, decoding_panel, html_box, model_picker
from unmask.playground.playback import Frame, Models, play
from unmask.reasoning import Ledger

_OPENING = "Send a message to begin."


def chat_tab(models: Models) -> None:
    history = gr.State(())
    with gr.Row():
        with gr.Column(scale=1, min_width=300):
            model = model_picker(models)
            panel = decoding_panel()
            with gr.Accordion("Conversation", open=False):
                system = gr.Textbox(label="System message")
                about = "Messages that a prompt holds; older turns leave only their notes. 0 is all."
                keep_last = gr.Number(0, precision=0, label="keep_last", info=about)
            controls = RunControls("Send")
            clear = gr.Button("Clear the chat")
            notes = html_box(views.ledger(Ledger()))
        with gr.Column(scale=2):
            with gr.Column(elem_classes="transcript"):
                live, past = html_box(views.hint(_OPENING)), html_box()
            message = gr.Textbox(label="Message", max_lines=12)

    async def send(values: Values) -> AsyncIterator[dict[Any, Any]]:
        ledger = _ledger(values[history], values[system], values[keep_last] or 0)
        question = values[message]
        try:
            frame = Frame(values[model], question, ledger.messages(question), panel.typed(values))
        except ParameterError as error:
            yield {live: _unchanged(str(error))}
            return
        async with aclosing(play(models, [frame], values[controls.delay])) as steps:
            async for (frame,) in steps:
                if not frame.done:
                    yield {live: views.cards([frame])}
        if problem := frame.error or _overflow(frame, models[frame.model].engine.model.context):
            yield {live: _unchanged(problem)}
            return
        frames = (*values[history], frame)
        yield {history: frames, past: views.cards(frames), live: "", notes: _notes(frames, values[keep_last])}

    inputs = {history, model, system, keep_last, message, *panel.inputs}
    sending = controls.bind(send, message, inputs, [history, past, live, notes])
    past.change(_clear_message, [history, message], message, **PRIVATE)
    keep_last.change(_notes, [history, keep_last], notes, **PRIVATE)
    controls.stop.click(lambda: "", None, live, **PRIVATE)
    cleared = ((), "", views.hint(_OPENING), views.ledger(Ledger()))
    clear.click(lambda: cleared, None, [history, past, live, notes], cancels=sending, **PRIVATE)


def _ledger(frames: Sequence[Frame], system: str | None, keep_last: int) -> Ledger:
    ledger = Ledger(system or None, keep_last)
    for frame in frames:
        assert frame.answer
        ledger.record(frame.question, frame.answer)
    return ledger


def _notes(frames: Sequence[Frame], keep_last: int | None) -> str:
    return views.ledger(_ledger(frames, None, max(keep_last or 0, 0)))


def _clear_message(frames: Sequence[Frame], typed: str) -> Any:
    """Empties the message box, unless the visitor wrote in it while the turn played."""
    return "" if frames and typed == frames[-1].question else gr.skip()


def _overflow(frame: Frame, context: int) -> str | None:
    """A prompt can fit and still leave too little room for its answer."""
    assert frame.output and frame.answer
    length = len(frame.output.prompt_token_ids) + len(frame.answer.token_ids)
    if frame.answer.finish_reason == "length" and length >= context:
        return f"This model's maximum context length is {context} tokens, and the answer ran into it"
    return None


def _unchanged(problem: str) -> str:
    return views.refusal(f"{problem}. The chat is as it was.")
