"""The columns that hold an answer in a table, and how a line's fields become their cells.

To give answers a new field, write it to the line and add it to `OF_EACH_ANSWER` or `OF_THE_ROW`.
"""

from collections.abc import Collection
from typing import Any

import pyarrow
from pyarrow import float64, int64, list_, string, struct

from unmask.batch.input.schema import fitted
from unmask.batch.output.lines import as_plain

Cells = dict[str, Any]  # by column, without the null ones
Types = dict[str, pyarrow.DataType]  # by column

_IDS = list_(int64())
# For each token, a list of scores. A line has {token id: score}, but not every reader of Parquet knows maps.
_SCORES = list_(list_(struct({"token_id": int64(), "logprob": float64(), "rank": int64(), "decoded_token": string()})))
_TRAJECTORY = struct({"positions": _IDS, "token_ids": _IDS, "steps": _IDS, "logprobs": list_(float64())})

# A row has these for its first answer. With `n` above 1, the column `choices` has them for each of its answers.
OF_EACH_ANSWER = {
    "text": string(),
    "parsed": string(),  # JSON text, until the table has chosen a type that fits all its rows
    "reasoning": string(),
    "finish_reason": string(),
    "tool_calls": list_(struct({"name": string(), "arguments": string()})),
    "token_ids": _IDS,
    "logprobs": _SCORES,
    "trajectory": _TRAJECTORY,
}
OF_THE_ROW = {
    "prompt_token_ids": _IDS,
    "prompt_logprobs": _SCORES,
    "answers": string(),  # a decision's, as JSON, since their keys differ from row to row
    "response": string(),  # an OpenAI Batch line's, as JSON
    "prompt_tokens": int64(),
    "completion_tokens": int64(),
    "error": string(),
    "error_details": struct({"code": string(), "line": int64(), "file": string()}),
    "row": int64(),
}
# Every table has these and `row`. It has the others only if one of its rows has a value for them.
ALWAYS = ("text", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens", "error")
# What Ray Data adds to a row, and what Parquet's format 1 has. `output` is the whole line.
FLAT = pyarrow.schema({name: (OF_EACH_ANSWER | OF_THE_ROW)[name] for name in ALWAYS} | {"output": string()})


def answer_types(filled: Collection[str], parsed: pyarrow.DataType | None) -> Types:
    """The answer's columns in a table whose rows have values for those in `filled`."""
    kept = {*ALWAYS, "row", *filled, *(() if parsed is None else ["parsed"])}
    each = {name: kind for name, kind in (OF_EACH_ANSWER | {"parsed": parsed}).items() if name in kept}
    others = {"choices": list_(struct(each))} | OF_THE_ROW
    return each | {name: kind for name, kind in others.items() if name in kept}


def cells_of(line: dict[str, Any], only: Collection[str] | None = None) -> Cells:
    """A line's cells. If it has copied columns, which may have any names, ask `only` for some of `ALWAYS`."""

    def cells(values: dict[str, Any], types: Types) -> Cells:
        names = [name for name in types if values.get(name) is not None and (only is None or name in only)]
        return {name: _cell(values[name], types[name]) for name in names}

    def answer(choice: dict[str, Any]) -> Cells:
        is_json = "schema" in line and choice.get("finish_reason") == "stop"
        return cells(choice | {"parsed": choice["text"]} if is_json else choice, OF_EACH_ANSWER)

    fields = as_plain(line)
    error, usage = fields["error"], fields["usage"] or {"prompt_tokens": None, "completion_tokens": None}
    own = fields | usage | {"error": error and error["message"], "error_details": error}
    choices = {"choices": list(map(answer, fields["choices"]))} if "choices" in fields else {}
    return answer(fields) | choices | cells(own, OF_THE_ROW)


def _cell(value: Any, kind: pyarrow.DataType) -> Any:
    if kind is _SCORES:
        return [scores and [{"token_id": int(id), **score} for id, score in scores.items()] for scores in value]
    return value if kind is _IDS or kind is _TRAJECTORY else fitted(value, kind)
