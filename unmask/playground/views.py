"""Turns takes, ledgers and decisions into HTML. All of it comes from views.html, which escapes every value."""

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from unmask.playground.takes import Take
from unmask.reasoning import Ledger, boxed_answer


def _data_url(value: Any) -> str:
    """An export travels inside the page, so the server keeps no file of it."""
    return "data:application/json;base64," + base64.b64encode(json.dumps(value, indent=2).encode()).decode()


_environment = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_environment.filters.update(data_url=_data_url, boxed=boxed_answer)
_macros: Any = _environment.get_template("views.html").module


def header() -> str:
    return str(_macros.header())


def hint(text: str) -> str:
    return str(_macros.hint(text))


def refusal(text: str) -> str:
    return str(_macros.refusal(text))


def cards(takes: Sequence[Take]) -> str:
    return "".join(_macros.card(take) for take in takes)


def ledger(notebook: Ledger) -> str:
    return str(_macros.ledger(notebook.turns, notebook.notes()))


def decision(reply: Mapping[str, Any]) -> str:
    return str(_macros.decision(reply))
