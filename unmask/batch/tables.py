"""Answers as Arrow columns, whose types hold whatever the rows are."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow

from unmask.batch.lines import error_of, id_in, is_openai_answer

_TEXT, _COUNT = pyarrow.string(), pyarrow.int64()
ANSWER = pyarrow.schema(
    {
        **dict.fromkeys(("text", "reasoning", "finish_reason"), _TEXT),
        **dict.fromkeys(("prompt_tokens", "completion_tokens"), _COUNT),
        **dict.fromkeys(("error", "output"), _TEXT),
    }
)
SCHEMA = pyarrow.schema([("row", _COUNT), ("id", _TEXT), *ANSWER], metadata={"unmask.format_version": "1"})


def answer_cells(line: dict[str, Any], text: str) -> dict[str, Any]:
    """The values of `ANSWER` for a line and its JSON text."""
    answer, usage = line, line.get("usage")
    if is_openai_answer(line):
        body = line["response"]["body"] if line["response"] else {}
        first = (body.get("choices") or [{}])[0]
        message = first.get("message", {})
        answer = {"text": message.get("content"), "reasoning": message.get("reasoning")} | first
        usage = body.get("usage")
        if body.get("object") == "response":
            parts = [part for item in body["output"] for part in item.get("content") or ()]
            answer = {
                name: "".join(part["text"] for part in parts if part["type"] == kind) or None
                for name, kind in (("text", "output_text"), ("reasoning", "reasoning_text"))
            }
    cells = {name: _valid(answer.get(name)) for name in ("text", "reasoning", "finish_reason")}
    for name, other in (("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")):
        cells[name] = (usage or {}).get(name, (usage or {}).get(other))
    return cells | {"error": _valid(error_of(line)), "output": text}


def output_table(lines: Sequence[bytes]) -> pyarrow.Table:
    rows = []
    for text in (line.decode().removesuffix("\n") for line in lines):
        id = id_in(fields := json.loads(text))
        key = {"row": fields["row"], "id": _valid(id) if isinstance(id, str) else json.dumps(id)}
        rows.append(key | answer_cells(fields, text))
    return pyarrow.Table.from_pylist(rows, SCHEMA)


def _valid(text: str | None) -> str | None:
    """Arrow refuses a lone surrogate, which JSON allows."""
    return text and text.encode(errors="backslashreplace").decode()
