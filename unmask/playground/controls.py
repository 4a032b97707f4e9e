"""The controls that the tabs share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gradio as gr

from unmask.playground.playback import Models
from unmask.playground.settings import SettingsPanel
from unmask.sampler.params import SamplingParams

Values = Mapping[Any, Any]  # what Gradio passes for a set of inputs: each one's value, by component
PRIVATE: Mapping[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}  # for every event

_COMMON = ("max_tokens", "temperature", "seed", "thinking", "block_size", "steps", "commit", "threshold")
_NOT_SHOWN = ("n", "logprobs", "prompt_logprobs")  # a card holds one answer's text


def html_box(html: str = "") -> gr.HTML:
    """It shows raw HTML, so give it only what `views` returns, which is escaped."""
    return gr.HTML(html, apply_default_css=False, js_on_load=None)


def model_picker(models: Models, number: int = 0) -> gr.Dropdown:
    names = list(models)
    return gr.Dropdown(names, value=names[number % len(names)], label="Model", filterable=False)


def decoding_panel() -> SettingsPanel:
    return SettingsPanel(SamplingParams, "Decoding settings", _COMMON, _NOT_SHOWN)


class RunControls:
    """Slow motion, a button to start and one to stop."""

    def __init__(self, verb: str) -> None:
        self.delay = gr.Slider(0, 2, value=0.2, step=0.05, label="Slow motion (s per step)")
        with gr.Row():
            self._start = gr.Button(verb, variant="primary", min_width=80)
            self.stop = gr.Button("Stop", min_width=80)

    def bind(self, run: Callable[..., Any], box: gr.Textbox, inputs: set[Any], outputs: Sequence[Any]) -> Any:
        """The start button and Enter in `box` both call `run`. Returns the event, which other buttons may cancel."""
        event = gr.on([self._start.click, box.submit], run, {self.delay, *inputs}, outputs, **PRIVATE)
        self.stop.click(None, cancels=event, **PRIVATE)
        return event
