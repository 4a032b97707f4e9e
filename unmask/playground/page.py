"""Builds the page from its tabs, and restores the controls to how the visitor left them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import gradio as gr
from pydantic import BaseModel, FiniteFloat, StrictBool, StrictStr, TypeAdapter

from unmask.playground import views
from unmask.playground.chat import ChatTab
from unmask.playground.controls import PRIVATE, html_box
from unmask.playground.playback import Models
from unmask.playground.settings import kept
from unmask.playground.tabs import bind_example, compare_tab, decisions_tab, solve_tab

_NUMBER: TypeAdapter[float] = TypeAdapter(FiniteFloat)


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
        controls = _kept_controls(page)
        load = partial(_restore, controls, notice)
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
    controls = _kept_controls(page, name)
    defaults = json.dumps({key: "" if control.value is None else control.value for key, control in controls.items()})
    reset.click(None, None, list(controls.values()), js=f"() => playground.reset({defaults})", **PRIVATE)


class _Stored(BaseModel):
    """What browser.js stores under an element's id whenever its control is changed."""

    version: Literal[1]
    value: StrictStr | StrictBool


def _kept_controls(page: gr.Blocks, tab: str = "") -> dict[str, Any]:
    """The controls that the browser keeps, by id: those of one tab, or all."""
    return {key: block for block in page.blocks.values() if (key := block.elem_id or "").startswith(kept(tab))}


def _restore(controls: dict[str, Any], notice: gr.HTML, stored: str) -> dict[Any, Any]:
    """Each control's stored value, and a notice of stored values that fit no control. Those are not deleted."""
    updates, unused = {}, {}
    for key, text in json.loads(stored).items():
        try:
            control, value = controls[key], _Stored.model_validate_json(text).value
            # A model that is not loaded this time is no fault. Its picker shows the one that stands in for it.
            if not key.endswith("-model") or value in _choices(control):
                updates[control] = _fit(control, value)
        except (KeyError, ValueError):
            unused[key.removeprefix(kept())] = text
    return updates | {notice: views.unused_settings(unused)}


def _choices(control: gr.Radio) -> list[Any]:
    return [choice for _, choice in control.choices]


def _fit(control: Any, value: str | bool) -> Any:
    """A stored value as the control takes it. Raises ValueError if it cannot."""
    if isinstance(value, bool) != isinstance(control, gr.Checkbox):
        raise ValueError
    if isinstance(control, gr.Radio) and value not in _choices(control):
        raise ValueError
    if isinstance(control, gr.Slider):  # its box holds any number until the focus leaves it
        return min(max(_NUMBER.validate_python(value or 0), control.minimum), control.maximum)
    return _NUMBER.validate_python(value or 0) if isinstance(control, gr.Number) else value
