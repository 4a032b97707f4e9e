"""`unmask decide`: answers typed questions about a state."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from unmask import EngineConfig, ParameterError
from unmask.cli.flags import with_flags
from unmask.config.strict_json import read_json


@with_flags(config=EngineConfig)
def decide(
    config: EngineConfig,
    request: Annotated[
        Path | None, typer.Argument(help="A JSON file with the request's fields, or - for standard input.")
    ] = None,
    state: Annotated[str | None, typer.Option(help="The text to decide about.")] = None,
    questions: Annotated[str | None, typer.Option(metavar="JSON", help="{id: question}.")] = None,
    instructions: Annotated[str | None, typer.Option(help="For all the questions.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="A file. Repeat the flag for several.")] = None,
    thinking: Annotated[str | None, typer.Option(metavar="off|auto|always", help="By default auto.")] = None,
    seed: Annotated[int | None, typer.Option(help="By default 42.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="super-decider|none", help="By default from the name.")] = None,
) -> None:
    """Print a probability for every allowed answer to each question, as JSON. Flags override the file's fields."""
    from unmask.cli.console import start_llm
    from unmask.decisions import DecisionRequest

    body = {}
    if request:
        body = _object(sys.stdin.buffer.read() if str(request) == "-" else request.read_bytes(), str(request))
    flags: dict[str, Any] = {"state": state, "instructions": instructions, "images": image}
    flags |= {"thinking": thinking, "seed": seed, "preset": preset}
    if questions is not None:
        flags["questions"] = _object(questions, "--questions")
    body |= {name: value for name, value in flags.items() if value is not None}
    DecisionRequest.parse(body, open_files=True)  # refuse a faulty schema before the model loads
    print(json.dumps(start_llm(config).decide_many([body])[0], indent=2))


def _object(text: str | bytes, source: str) -> dict[str, Any]:
    if not isinstance(value := read_json(source, text), dict):
        raise ParameterError("request", f"{source} must hold a JSON object")
    return value
