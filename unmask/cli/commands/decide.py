"""`unmask decide`: answers typed questions about a state."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from unmask import EngineConfig, ParameterError
from unmask.cli.console import start_llm
from unmask.cli.flags import with_flags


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
    from unmask.decisions import DecisionRequest

    body = {}
    if request:
        body = _object(sys.stdin.buffer.read() if str(request) == "-" else request.read_bytes(), str(request))
    flags: dict[str, Any] = {
        "state": state,
        "questions": questions and _object(questions, "--questions"),
        "images": image,
    }
    flags |= {"instructions": instructions, "thinking": thinking, "seed": seed, "preset": preset}
    body |= {name: value for name, value in flags.items() if value is not None}
    DecisionRequest.parse(body, open_files=True)  # refuse a faulty schema before the model loads
    print(json.dumps(start_llm(config).decide_many([body])[0], indent=2))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A question that was copied and not renamed would silently replace the first."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} appears twice in one object")
    return dict(pairs)


def _object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ParameterError("request", f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ParameterError("request", f"{source} must hold a JSON object")
    return value
