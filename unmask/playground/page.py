"""The page, and its tabs for one prompt: solve, and compare."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import gradio as gr

from unmask.playground import views
from unmask.playground.chat import chat_tab
from unmask.playground.controls import PRIVATE, RunControls, Values, decoding_panel, html_box, model_picker
from unmask.playground.decisions import decisions_tab
from unmask.playground.playback import Frame, Models, play

EXAMPLES = {
    "demo-reasoning": ("4*6-9+2*3-8", "7+5-3*2"),
    "demo": ("sort 7 3 9 1", "reverse planet", "shuffle 7 3 9 1", "split 7 4"),
}


def build_page(models: Models) -> gr.Blocks:
    # Without analytics there is no version check either. Uploads are deleted after an hour, and at exit.
    with gr.Blocks(title="unmask playground", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        html_box(views.header())
        tabs = {"Solve": _solve_tab, "Chat": chat_tab, "Compare": _compare_tab, "Decisions": decisions_tab}
        for name, build in tabs.items():
            with gr.Tab(name, elem_id=name.lower()):
                build(models)
    return page.queue(default_concurrency_limit=None, api_open=False)  # the engines do the queueing


class _Side:
    """A model and its settings."""

    def __init__(self, models: Models, number: int = 0) -> None:
        self.model = model_picker(models, number)
        self._panel = decoding_panel()
        self.inputs = {self.model, *self._panel.inputs}

    def frame(self, values: Values, question: str, templated: bool) -> Frame:
        messages = [{"role": "user", "content": question}] if templated else None
        return Frame(values[self.model], question, messages, self._panel.typed(values))


class _Question:
    def __init__(self, models: Models) -> None:
        self.text = gr.Textbox(EXAMPLES.get(next(iter(models)), ("",))[0], label="Prompt", max_lines=12)
        self.templated = gr.Checkbox(True, label="Use the chat template")

    def offer_examples(self, models: Models, sides: list[_Side]) -> None:
        with gr.Row(elem_classes="examples"):
            for name in models:
                for example in EXAMPLES.get(name, ()):
                    fill: partial[list[str]] = partial(list, [example, *[name] * len(sides)])
                    gr.Button(example, size="sm").click(fill, None, [self.text, *(s.model for s in sides)], **PRIVATE)

    def run_on(self, models: Models, sides: list[_Side], boxes: list[gr.HTML], controls: RunControls) -> None:
        async def run(values: Values) -> AsyncIterator[dict[gr.HTML, str]]:
            frames = [side.frame(values, values[self.text], values[self.templated]) for side in sides]
            async with aclosing(play(models, frames, values[controls.delay])) as steps:
                async for step in steps:
                    yield {box: views.cards([frame]) for box, frame in zip(boxes, step, strict=True)}

        inputs = {self.text, self.templated}.union(*(side.inputs for side in sides))
        controls.bind(run, self.text, inputs, boxes)


def _solve_tab(models: Models) -> None:
    with gr.Row():
        with gr.Column(scale=1, min_width=300):
            side = _Side(models)
            controls = RunControls("Solve")
        with gr.Column(scale=2):
            with gr.Group():
                question = _Question(models)
            question.offer_examples(models, [side])
            shown = html_box(views.hint("Press Solve, and watch each block fill in."))
    question.run_on(models, [side], [shown], controls)


def _compare_tab(models: Models) -> None:
    with gr.Row():
        with gr.Column(scale=1, min_width=300):
            controls = RunControls("Run both")
        with gr.Column(scale=2) as asking, gr.Group():
            question = _Question(models)
    sides, boxes = [], []
    with gr.Row():
        for number in range(2):
            with gr.Column(elem_classes="side"):
                boxes.append(html_box(views.hint("Choose a model and settings for this side.")))
                sides.append(_Side(models, number))
    with asking:
        question.offer_examples(models, sides)
    question.run_on(models, sides, boxes, controls)
