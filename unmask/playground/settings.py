"""Derives a panel of controls from a dataclass of options, and reads what was typed into them."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import gradio as gr

from unmask.options import Option, options_of
from unmask.strict_json import read_json

T = TypeVar("T")
Typed = Mapping[str, str]  # by option; empty is the default


class SettingsPanel:
    """The options in `first` come first, and those in `omit` get no control."""

    def __init__(self, cls: type, title: str, first: Collection[str] = (), omit: Collection[str] = ()) -> None:
        specs = sorted((spec for spec in options_of(cls) if spec.name not in omit), key=lambda s: s.name not in first)
        with gr.Accordion(title, open=False), gr.Column(elem_classes="settings"):
            self._controls = {spec.name: _control(spec) for spec in specs}
        self.inputs = set(self._controls.values())

    def typed(self, values: Mapping[Any, Any]) -> Typed:
        return {name: values[control] or "" for name, control in self._controls.items()}


def read_settings(cls: type[T], typed: Typed) -> T:
    given = [spec for spec in options_of(cast(Any, cls)) if typed.get(spec.name, "").strip()]
    return cls(**{spec.name: _read(spec, typed[spec.name].strip()) for spec in given})


def _is_json(spec: Option) -> bool:
    return get_origin(spec.kind) not in (None, Literal)


def _control(spec: Option) -> gr.Textbox | gr.Dropdown:
    if spec.kind is bool or get_origin(spec.kind) is Literal:
        choices = [(choice, choice) for choice in get_args(spec.kind) or ("true", "false")]
        return gr.Dropdown([("default", ""), *choices], value="", label=spec.name, info=spec.help, filterable=False)
    hint = "default, or JSON" if _is_json(spec) else "default"
    return gr.Textbox(label=spec.name, info=spec.help, placeholder=hint, max_lines=1)


def _read(spec: Option, text: str) -> Any:
    if spec.kind is bool or _is_json(spec):
        return read_json(spec.name, text)
    try:
        return spec.kind(text) if spec.kind in (int, float) else text
    except ValueError:
        return text  # the option's own check says what it takes
