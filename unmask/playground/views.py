"""Turns frames, ledgers and decisions into HTML. All of it comes from views.html, which escapes every value."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from unmask.reasoning import boxed_answer


def _data_url(value: Any) -> str:
    """An export travels inside the page, so the server keeps no file of it."""
    return "data:application/json;base64," + base64.b64encode(json.dumps(value, indent=2).encode()).decode()


_environment = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_environment.filters.update(data_url=_data_url, boxed=boxed_answer)
_macros: Any = _environment.get_template("views.html").module


def _macro(name: str) -> Callable[..., str]:
    """It returns a plain `str`, since Jinja's `Markup` would escape whatever is joined to it."""
    return lambda *values: str(getattr(_macros, name)(*values))


header, hint, refusal = _macro("header"), _macro("hint"), _macro("refusal")
cards, ledger, decision = _macro("cards"), _macro("ledger"), _macro("decision")
