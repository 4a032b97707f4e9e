"""The decisions tab: a state, images and typed questions in, and a bar for every answer out."""

from collections.abc import AsyncGenerator
from functools import partial

import gradio as gr

from unmask.config.strict_json import read_json
from unmask.decisions.decide import decide
from unmask.decisions.schema import DecisionRequest, DecisionSettings
from unmask.entrypoints.async_llm import EngineDeadError
from unmask.errors import GenerationError, MissingExtraError, ParameterError
from unmask.playground import views
from unmask.playground.controls import RunButtons, Values, html_box, model_picker
from unmask.playground.playback import Models, loaded
from unmask.playground.settings import SettingsPanel, kept, read_settings

_STATE = "I was charged twice."
_QUESTIONS = """{
  "team": {"type": "choice", "instructions": "Who helps?",
           "criteria": {"billing": "", "tech": ""}},
  "anger": {"type": "score", "instructions": "How angry?",
            "criteria": ["calm", "annoyed", "furious"]}
}"""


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
