"""The tabs that run one request at each press: Solve, Compare and Decisions."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import gradio as gr

from unmask.config.strict_json import read_json
from unmask.decisions.decide import decide
from unmask.decisions.schema import DecisionRequest, DecisionSettings
from unmask.errors import EngineDeadError, GenerationError, MissingExtraError, ParameterError
from unmask.playground import views
from unmask.playground.controls import PRIVATE, RunButtons, Values, decoding_panel, html_box, model_picker, slow_motion
from unmask.playground.playback import Frame, Models, loaded, play, tidy
from unmask.playground.settings import SettingsPanel, kept, read_settings
from unmask.playground.toys import TOYS

_PROMPT = "Why is the sky blue?"  # for a model that is not built in
_STATE = "I was charged twice."
_QUESTIONS = """{
  "team": {"type": "choice", "instructions": "Who helps?",
           "criteria": {"billing": "", "tech": ""}},
  "anger": {"type": "score", "instructions": "How angry?",
            "criteria": ["calm", "annoyed", "furious"]}
}"""

Example = tuple[gr.Button, dict[Any, Any]]  # and the value that it gives to each control


class _Side:
    """A model and its settings."""

    def __init__(self, models: Models, place: str, number: int, stepwise: bool) -> None:
        self.model = model_picker(models, place, number)
        label = "One token per step, where the rule has a threshold"
        self.stepwise = gr.Checkbox(stepwise, label=label, elem_id=kept(place, "stepwise"))
        self._panel = decoding_panel(place)
        self.inputs = {self.model, self.stepwise, *self._panel.inputs}

    def frame(self, values: Values, question: str, templated: bool) -> Frame:
        question = tidy(question, values[self.model], templated)
        messages = [{"role": "user", "content": question}] if templated else None
        return Frame(values[self.model], question, messages, self._panel.typed(values), values[self.stepwise])


class _Question:
    def __init__(self, models: Models, tab: str) -> None:
        toy = TOYS.get(next(iter(models)))
        with gr.Group():
            self.text = gr.Textbox(
                toy.examples[0] if toy else _PROMPT, label="Prompt", max_lines=12, elem_id=kept(tab, "prompt")
            )
            self.templated = gr.Checkbox(True, label="Use the chat template", elem_id=kept(tab, "templated"))
        offered = [(name, prompt) for name in models if name in TOYS for prompt in TOYS[name].examples]
        with gr.Row(elem_classes="examples", visible=bool(offered)):
            self.examples = [(gr.Button(prompt, size="sm"), name, prompt) for name, prompt in offered]

    def run_on(
        self, models: Models, sides: list[_Side], boxes: list[gr.HTML], delay: gr.Slider, buttons: RunButtons
    ) -> None:
        async def run(values: Values) -> AsyncGenerator[dict[gr.HTML, str], None]:
            frames = [side.frame(values, values[self.text], values[self.templated]) for side in sides]
            yield dict(zip(boxes, map(views.card, frames), strict=True))  # the first step may be long in coming
            async with aclosing(play(models, frames, values[delay])) as steps:
                async for step in steps:
                    yield dict(zip(boxes, map(views.card, step), strict=True))

        inputs = {self.text, self.templated, delay}.union(*(side.inputs for side in sides))
        buttons.bind(run, self.text, inputs, boxes)


def solve_tab(models: Models) -> list[Example]:
    toy = TOYS.get(next(iter(models)))
    with gr.Row():
        with gr.Column(scale=2):
            question = _Question(models, "solve")
            with gr.Column(elem_classes="stage"):
                buttons = RunButtons("solve", "Solve")
                shown = html_box(views.hint("Press Solve, and watch each block fill in."))
        with gr.Column(scale=1, min_width=300):
            side = _Side(models, "solve", 0, bool(toy and toy.is_hasty))
            delay = slow_motion("solve")
    question.run_on(models, [side], [shown], delay, buttons)
    return [
        (button, {question.text: prompt, side.model: name, side.stepwise: TOYS[name].is_hasty})
        for button, name, prompt in question.examples
    ]


def compare_tab(models: Models) -> list[Example]:
    # No other model shares a toy's tasks, so a toy starts against itself.
    is_toy = next(iter(models)) in TOYS
    with gr.Row():
        with gr.Column(scale=2):
            question = _Question(models, "compare")
        with gr.Column(scale=1, min_width=300):
            delay = slow_motion("compare")
    with gr.Column(elem_classes="stage"):
        buttons = RunButtons("compare", "Run both")
        with gr.Row():
            boxes = []
            for name in "AB":
                with gr.Column(elem_classes="result"):
                    html_box(views.heading(f"Side {name}"))
                    boxes.append(html_box(views.hint("Press Run both. The settings are below.")))
    sides = []
    with gr.Row():
        for number, name in enumerate("AB"):
            with gr.Column(elem_classes="side"):
                html_box(views.heading(f"Settings of side {name}"))
                sides.append(_Side(models, f"compare-{name}", 0 if is_toy else number, is_toy and number == 1))
    question.run_on(models, sides, boxes, delay, buttons)
    return [
        (button, {question.text: prompt} | {side.model: name for side in sides})
        for button, name, prompt in question.examples
    ]


def bind_example(button: gr.Button, values: dict[Any, Any]) -> None:
    by_id = json.dumps({control.elem_id: value for control, value in values.items()})
    button.click(None, None, list(values), js=f"() => playground.fill({by_id})", **PRIVATE)


def decisions_tab(models: Models) -> None:
    with gr.Row():
        with gr.Column():
            model = model_picker(models, "decisions")
            key = partial(kept, "decisions")
            state = gr.Textbox(_STATE, label="State", lines=2, elem_id=key("state"))
            questions = gr.Textbox(_QUESTIONS, label="Questions (JSON)", lines=6, elem_id=key("questions"))
            instructions = gr.Textbox(label="Instructions", placeholder="optional", elem_id=key("instructions"))
            # These are plain files, so that Gradio does not convert them. The engine checks them.
            images = gr.File(label="Images (not kept after a reload)", file_count="multiple", height=130)
            panel = SettingsPanel(DecisionSettings, "decisions", "Decision settings")
        with gr.Column(), gr.Column(elem_classes="stage"):
            buttons = RunButtons("decisions", "Decide")
            shown = html_box(views.hint("Press Decide, and see how likely each answer is."))

    async def run(values: Values) -> AsyncGenerator[str, None]:
        yield views.deciding()
        try:
            llm = loaded(models, values[model])
            body = {
                "state": values[state],
                "questions": read_json("questions", values[questions]),
                "instructions": values[instructions],
                "images": values[images],
                **vars(read_settings(DecisionSettings, panel.typed(values))),
            }
            request = DecisionRequest.parse(body, open_files=True)  # Gradio passes only the paths of uploads
            yield views.decision(await llm.run_rounds(decide(llm.inputs, request)), values[model])
        except (ParameterError, GenerationError, MissingExtraError, EngineDeadError) as error:
            yield views.refusal(str(error))

    buttons.bind(run, instructions, {model, state, questions, instructions, images, *panel.inputs}, [shown])
