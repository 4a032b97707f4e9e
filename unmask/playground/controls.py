"""The controls that the tabs share."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import gradio as gr

from unmask.config.sampling import SamplingParams
from unmask.playground.playback import Models
from unmask.playground.settings import SettingsPanel, kept

Updates = AsyncGenerator[Any, None]  # the new contents of a tab's cards, again and again
Values = Mapping[Any, Any]  # what Gradio passes for a set of inputs: each one's value, by component
PRIVATE: Mapping[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}  # for every event

_COMMON = ("max_tokens", "temperature", "seed", "thinking", "block_size", "steps", "commit", "threshold")
_NOT_SHOWN = ("n", "logprobs", "prompt_logprobs", "return_trajectory")  # a card holds one answer's text


def html_box(html: str = "", js_on_load: str | None = None) -> gr.HTML:
    """A box of raw HTML. Give it only what `views` returns, which is escaped."""
    return gr.HTML(html, apply_default_css=False, js_on_load=js_on_load)


def model_picker(models: Models, place: str, number: int = 0) -> gr.Radio:
    """Radio buttons for the model. Gradio's dropdown would open over the page whenever the focus passed through."""
    names = list(models)
    picker = gr.Radio(names, value=names[number % len(names)], label="Model", elem_id=kept(place, "model"))
    # Gradio would refuse the choice of a page from before a restart, in words of its own. `loaded` explains it.
    picker.preprocess = str  # type: ignore[assignment]
    return picker


def decoding_panel(place: str) -> SettingsPanel:
    return SettingsPanel(SamplingParams, place, "Decoding settings", _COMMON, _NOT_SHOWN)


def slow_motion(tab: str) -> gr.Slider:
    return gr.Slider(0, 2, 0.2, step=0.05, label="Slow motion (s per step)", buttons=[], elem_id=kept(tab, "delay"))


class RunButtons:
    """A start and a stop button. Put them, with the results, in a column of the class "stage"."""

    def __init__(self, tab: str, verb: str) -> None:
        self._tab = tab
        with gr.Row():
            self._start = gr.Button(verb, variant="primary", min_width=80)
            self.stop = gr.Button("Stop", min_width=80)

    def pressed(self, box: gr.Textbox) -> Any:
        """The event of the start button, or Enter in `box`. It scrolls the stage into view."""
        return gr.on([self._start.click, box.submit], None, js=f"() => playground.reveal('{self._tab}')", **PRIVATE)

    def bind(
        self, run: Callable[[Values], Updates], box: gr.Textbox, inputs: set[Any], cards: Sequence[gr.HTML]
    ) -> None:
        """Each press starts `run`, and first ends the run that the same window is still showing."""
        endings: WeakValueDictionary[str | None, asyncio.Event] = WeakValueDictionary()  # by window

        async def end_previous(request: gr.Request) -> None:
            if ending := endings.get(request.session_hash):
                ending.set()

        async def start(values: Values, request: gr.Request) -> AsyncIterator[Any]:
            ending = endings[request.session_hash] = asyncio.Event()
            async with aclosing(run(values)) as updates:
                while (update := await _next_unless(ending, updates)) is not None:
                    yield update

        cleared = self.pressed(box).then(end_previous, **PRIVATE)
        running = cleared.then(start, inputs, cards, trigger_mode="always_last", **PRIVATE)
        self.stop.click(None, cancels=running, **PRIVATE)
        # This follows the last frame, even one that was on its way when Stop was pressed.
        for card, ended in product(cards, (running.then, running.failure)):
            ended(None, card, card, js="(html) => playground.markStopped(html)", **PRIVATE)


async def _next_unless(ending: asyncio.Event, updates: Updates) -> Any:
    """The next update, or None if there is no more or `ending` is set first."""
    step, ended = asyncio.ensure_future(anext(updates, None)), asyncio.ensure_future(ending.wait())
    try:
        await asyncio.wait([step, ended], return_when=asyncio.FIRST_COMPLETED)
    finally:
        ended.cancel()
        step.cancel()
        await asyncio.wait([step])  # a generator cannot be closed while it runs
    return None if ending.is_set() else step.result()
