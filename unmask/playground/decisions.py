"""The decisions tab: a state, images and typed questions in, and a bar for every answer out."""

import gradio as gr

from unmask.decisions.decide import decide
from unmask.decisions.schema import DecisionRequest, DecisionSettings
from unmask.entrypoints.async_llm import EngineDeadError
from unmask.errors import GenerationError, MissingExtraError, ParameterError
from unmask.playground import views
from unmask.playground.controls import PRIVATE, Values, html_box, model_picker
from unmask.playground.playback import Models
from unmask.playground.settings import SettingsPanel, read_settings
from unmask.strict_json import read_json

_STATE = "I was charged twice."
_QUESTIONS = """{
  "team": {"type": "choice", "instructions": "Who helps?",
           "criteria": {"billing": "", "tech": ""}},
  "anger": {"type": "score", "instructions": "How angry?",
            "criteria": ["calm", "annoyed", "furious"]}
}"""
_OPENING = "Press Decide. The built-in models were not trained to decide, so their probabilities mean nothing."


def decisions_tab(models: Models) -> None:
    with gr.Row():
        with gr.Column():
            model = model_picker(models)
            state = gr.Textbox(_STATE, label="State", lines=2)
            questions = gr.Textbox(_QUESTIONS, label="Questions (JSON)", lines=6, elem_classes="code")
            instructions = gr.Textbox(label="Instructions", placeholder="optional")
            images = gr.File(label="Images", file_count="multiple", height=130)  # as uploaded: the engine checks them
            panel = SettingsPanel(DecisionSettings, "Decision settings")
        with gr.Column():
            start = gr.Button("Decide", variant="primary")
            shown = html_box(views.hint(_OPENING))

    async def run(values: Values) -> str:
        llm = models[values[model]]
        try:
            body = {
                "state": values[state],
                "questions": read_json("questions", values[questions]),
                "instructions": values[instructions],
                "images": values[images],
                **vars(read_settings(DecisionSettings, panel.typed(values))),
            }
            request = DecisionRequest.parse(body, open_files=True)  # Gradio passes only the paths of uploads
            return views.decision(await llm.run_rounds(decide(llm.engine, request)))
        except (ParameterError, GenerationError, MissingExtraError, EngineDeadError) as error:
            return views.refusal(str(error))

    start.click(run, {model, state, questions, instructions, images, *panel.inputs}, shown, **PRIVATE)
