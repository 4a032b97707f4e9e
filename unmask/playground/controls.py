"""The controls that the tabs share."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import gradio as gr

from unmask.playground.playback import Models
from unmask.playground.settings import SettingsPanel
from unmask.playground.storage import kept
from unmask.sampler.params import SamplingParams

Values = Mapping[Any, Any]  # what Gradio passes for a set of inputs: each one's value, by component
PRIVATE: Mapping[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}  # for every event

_COMMON = ("max_tokens", "temperature", "seed", "thinking", "block_size", "steps", "commit", "threshold")
_NOT_SHOWN = ("n", "logprobs", "prompt_logprobs")  # a card holds one answer's text


def html_box(html: str = "", js_on_load: str | None = None) -> gr.HTML:
    """It shows raw HTML, so give it only what `views` returns, which is escaped."""
    return gr.HTML(html, apply_default_css=False, js_on_load=js_on_load)


def model_picker(models: Models, place: str, number: int = 0) -> gr.Radio:
    """Radio buttons, since Gradio's dropdown opens over the page whenever the focus passes through it."""
    names = list(models)
    return gr.Radio(names, value=names[number % len(names)], label="Model", elem_id=kept(place, "model"))


def decoding_panel(place: str) -> SettingsPanel:
    return SettingsPanel(SamplingParams, place, "Decoding settings", _COMMON, _NOT_SHOWN)


def slow_motion(tab: str) -> gr.Slider:
    return gr.Slider(0, 2, 0.2, step=0.05, label="Slow motion (s per step)", buttons=[], elem_id=kept(tab, "delay"))


class RunButtons:
    """One to start and one to stop. Put them, with the results, in a column of the class "stage"."""

    def __init__(self, tab: str, verb: str) -> None:
        self._tab = tab
        with gr.Row():
            self._start = gr.Button(verb, variant="primary", min_width=80)
            self.stop = gr.Button("Stop", min_width=80)

    def pressed(self, box: gr.Textbox) -> Any:
        """The event of the start button, or Enter in `box`. It scrolls the stage into view."""
        return gr.on([self._start.click, box.submit], None, js=f"() => playground.reveal('{self._tab}')", **PRIVATE)

    def bind(self, run: Callable[..., Any], box: gr.Textbox, inputs: set[Any], cards: Sequence[gr.HTML]) -> None:
        running = self.pressed(box).then(run, inputs, cards, **PRIVATE)
        self.stop.click(None, cancels=running, **PRIVATE)
        # This follows the last frame, even one that was on its way when Stop was pressed.
        for card, ended in product(cards, (running.then, running.failure)):
            ended(None, card, card, js="(html) => playground.markStopped(html)", **PRIVATE)
