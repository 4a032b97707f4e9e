"""Builds the page from its tabs, and restores the controls to how the visitor left them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from unmask.playground import views
from unmask.playground.chat import ChatTab
from unmask.playground.controls import PRIVATE, html_box
from unmask.playground.decisions import decisions_tab
from unmask.playground.playback import Models
from unmask.playground.prompting import bind_example, compare_tab, solve_tab
from unmask.playground.storage import kept_controls, restore


def build_page(models: Models) -> gr.Blocks:
    # Without analytics there is no version check either. Uploads are deleted after an hour, and at exit.
    with gr.Blocks(title="unmask playground", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        html_box(views.header(models))
        notice, stored = html_box(), gr.Textbox(visible=False)
        with gr.Tabs(overflow_behavior="wrap"):
            with _tab(page, "Solve"):
                examples = solve_tab(models)
            with _tab(page, "Chat") as chat_tab:
                chat = ChatTab(models)
            with _tab(page, "Compare"):
                examples += compare_tab(models)
            with _tab(page, "Decisions"):
                decisions_tab(models)
        controls = kept_controls(page)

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


@contextmanager
def _tab(page: gr.Blocks, title: str) -> Iterator[gr.Tab]:
    """A tab, which ends with a button that resets its own controls."""
    name = title.lower()
    with gr.Tab(title, id=name, elem_id=name) as tab:
        yield tab
        reset = gr.Button("Reset this tab", size="sm", elem_classes="reset")
    controls = kept_controls(page, name)
    defaults = json.dumps({key: "" if control.value is None else control.value for key, control in controls.items()})
    reset.click(None, None, list(controls.values()), js=f"() => playground.reset({defaults})", **PRIVATE)
