"""Derives a panel of controls from a dataclass of options, and reads what was typed into them."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, cast, get_origin

import gradio as gr

from unmask.config.options import Option, options_of
from unmask.config.strict_json import read_json

T = TypeVar("T")
Typed = Mapping[str, str]  # by option; one that is left out or blank has its default


def kept(*names: str) -> str:
    """The element id for a control whose value the browser stores. Changing an id loses what visitors stored."""
    return "unmask-setting-" + "-".join(names)


class SettingsPanel:
    """A control for each option of `cls`. Those in `first` come first, and those in `omit` are left out."""

    def __init__(
        self, cls: type, place: str, title: str, first: Collection[str] = (), omit: Collection[str] = ()
    ) -> None:
        specs = sorted((spec for spec in options_of(cls) if spec.name not in omit), key=lambda s: s.name not in first)
        with gr.Accordion(title, open=False), gr.Column(elem_classes="settings"):
            self._controls = {spec.name: _control(spec, kept(place, "option", spec.name)) for spec in specs}
        self.inputs = set(self._controls.values())

    def typed(self, values: Mapping[Any, Any]) -> Typed:
        return {name: text for name, control in self._controls.items() if (text := (values[control] or "").strip())}


def read_settings(cls: type[T], typed: Typed) -> T:
    given = [spec for spec in options_of(cast(Any, cls)) if typed.get(spec.name, "").strip()]
    return cls(**{spec.name: _read(spec, typed[spec.name].strip()) for spec in given})


def _is_json(spec: Option) -> bool:
    return get_origin(spec.kind) not in (None, Literal)


def _control(spec: Option, elem_id: str) -> gr.Textbox | gr.Radio:
    if spec.kind is bool or spec.values:
        choices = [(choice, choice) for choice in spec.values or ("true", "false")]
        return gr.Radio([("default", ""), *choices], value="", label=spec.name, info=spec.help, elem_id=elem_id)
    hint = "default, or JSON" if _is_json(spec) else "default"
    return gr.Textbox(label=spec.name, info=spec.help, placeholder=hint, max_lines=1, elem_id=elem_id)


def _read(spec: Option, text: str) -> Any:
    if spec.kind is bool or _is_json(spec):
        return read_json(spec.name, text)
    try:
        return spec.kind(text) if spec.kind in (int, float) else text
    except ValueError:
        return text  # the option's own check says what it takes
