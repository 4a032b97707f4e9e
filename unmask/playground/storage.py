"""Restores the controls from the browser's local storage.

browser.js stores each control as it is changed, under its element's id, as `{"version": 1, "value": ...}`.
"""

import json
from typing import Any, Literal

import gradio as gr
from pydantic import BaseModel, FiniteFloat, StrictBool, StrictStr, TypeAdapter

from unmask.playground import views

PREFIX = "unmask-setting-"
_NUMBER: TypeAdapter[float] = TypeAdapter(FiniteFloat)


class _Stored(BaseModel):
    version: Literal[1]
    value: StrictStr | StrictBool


def kept(*names: str) -> str:
    """The element id for a control whose value the browser stores. Changing an id loses what visitors stored."""
    return PREFIX + "-".join(names)


def kept_controls(page: gr.Blocks, tab: str = "") -> dict[str, Any]:
    """The controls that the browser keeps, by id: those of one tab, or all."""
    return {key: block for block in page.blocks.values() if (key := block.elem_id or "").startswith(kept(tab))}


def restore(controls: dict[str, Any], stored: str) -> tuple[dict[Any, Any], str]:
    """Each control's stored value, and a notice of stored values that fit no control. Those are not deleted."""
    updates, unused = {}, {}
    for key, text in json.loads(stored).items():
        try:
            control, value = controls[key], _Stored.model_validate_json(text).value
            # A model that is not loaded this time is no fault. Its picker shows the one that stands in for it.
            if not key.endswith("-model") or value in _choices(control):
                updates[control] = _fit(control, value)
        except (KeyError, ValueError):
            unused[key.removeprefix(PREFIX)] = text
    return updates, views.unused_settings(unused)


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
