"""The page: its tabs, and their return to how the visitor left them."""

from typing import Any

import gradio as gr

from unmask.playground import views
from unmask.playground.chat import ChatTab
from unmask.playground.controls import PRIVATE, html_box
from unmask.playground.decisions import decisions_tab
from unmask.playground.playback import Models
from unmask.playground.prompting import bind_example, compare_tab, solve_tab
from unmask.playground.storage import PREFIX, restore


def build_page(models: Models) -> gr.Blocks:
    # Without analytics there is no version check either. Uploads are deleted after an hour, and at exit.
    with gr.Blocks(title="unmask playground", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        html_box(views.header(models))
        notice, stored = html_box(), gr.Textbox(visible=False)
        with gr.Tabs(overflow_behavior="wrap"):
            with _tab("Solve"):
                examples = solve_tab(models)
            with _tab("Chat") as chat_tab:
                chat = ChatTab(models)
            with _tab("Compare"):
                examples += compare_tab(models)
            with _tab("Decisions"):
                decisions_tab(models)
        reset = gr.Button("Reset prompts and settings", size="sm", elem_classes="reset")
        reset.click(None, js="() => playground.resetSettings()", **PRIVATE)

        controls = {key: block for block in page.blocks.values() if (key := block.elem_id or "").startswith(PREFIX)}

        def load(text: str) -> dict[Any, Any]:
            updates, unused = restore(controls, text)
            return {**updates, notice: unused}

        loaded = page.load(load, stored, [notice, *controls.values()], js="() => playground.beginRestore()", **PRIVATE)
        for ended in (loaded.then, loaded.failure):
            ended(None, js="() => playground.endRestore()", **PRIVATE)
        chat.redraw_on(loaded.then)
        chat.redraw_on(chat_tab.select)  # until it is first shown, the tab does not hear of other windows' turns
        # Events are called by number. With these last, an open page still works after a restart with other models.
        for example in examples:
            bind_example(*example)
    return page.queue(default_concurrency_limit=None, api_open=False)  # the engines do the queueing


def _tab(title: str) -> gr.Tab:
    return gr.Tab(title, id=title.lower(), elem_id=title.lower())
