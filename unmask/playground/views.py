"""Turns frames, ledgers and decisions into HTML. All of it comes from views.html, which escapes every value."""

import base64
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from unmask.playground.toys import TOYS, toy_for
from unmask.reasoning import boxed_answer

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_LITERALS = re.compile(r"""(?<!\w)'((?:[^'\\]|\\.)*)'(?!\w)|"(?:[^"\\]|\\.)*"|\b(?:True|False|None)\b""")


def _json_spelling(message: str) -> str:
    """Respells the Python values in an error's message as JSON, which is what visitors type."""

    def respell(literal: re.Match[str]) -> str:
        if literal[1] is None:
            return _CONSTANTS.get(literal[0], literal[0])
        return '"' + literal[1].replace("\\'", "'").replace('"', '\\"') + '"'

    return _LITERALS.sub(respell, message)


def _data_url(value: Any) -> str:
    """A value as a JSON file to download. It is inside the page, so the server keeps no file."""
    return "data:application/json;base64," + base64.b64encode(json.dumps(value, indent=2).encode()).decode()


_environment = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_environment.filters.update(data_url=_data_url, boxed=boxed_answer, json_spelling=_json_spelling)
_environment.globals.update(toys=TOYS, toy_for=toy_for)
_macros: Any = _environment.get_template("views.html").module


def _macro(name: str) -> Callable[..., str]:
    """A macro of views.html as a function. It returns `str`, since Jinja's `Markup` escapes what is joined to it."""
    return lambda *values: str(getattr(_macros, name)(*values))


header, heading, hint, refusal = map(_macro, ("header", "heading", "hint", "refusal"))
card, transcript, ledger, still_answering = map(_macro, ("card", "transcript", "ledger", "still_answering"))
deciding, decision, unused_settings = map(_macro, ("deciding", "decision", "unused_settings"))
