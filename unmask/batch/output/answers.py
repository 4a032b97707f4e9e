"""The columns that hold an answer in a table, and how a line's fields become their cells.

To give answers a new field, write it to the line and add it to `OF_EACH_ANSWER` or `OF_THE_ROW`.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow
from pyarrow import float64, int64, list_, string, struct

from unmask.batch.output.lines import as_plain

Cells = dict[str, Any]  # by column, without the null ones


@dataclass(frozen=True, slots=True)
class Column:
    type: pyarrow.DataType
    convert: Callable[[Any], Any] = lambda value: value  # from the line's value, which is not null
    always: bool = False  # otherwise a table has the column only if one of its rows has a value for it


def valid(text: str) -> str:
    """Escapes any lone surrogate, which JSON allows and Arrow refuses."""
    return text.encode(errors="backslashreplace").decode()


def json_text(value: Any) -> str:
    return valid(json.dumps(value, ensure_ascii=False))


def _listed(tokens: list[Any]) -> list[Any]:
    """Turns each token's {token id: score} into a list, since not every reader of Parquet knows maps."""
    return [scores and [{"token_id": int(id), **score} for id, score in scores.items()] for scores in tokens]


_SCORE = struct({"token_id": int64(), "logprob": float64(), "rank": int64(), "decoded_token": string()})

# A row has these for its first answer. With `n` above 1, the column `choices` has them for each of its answers.
OF_EACH_ANSWER = {
    "text": Column(string(), valid, always=True),
    "parsed": Column(string(), valid),  # JSON text, until the table has chosen a type that fits all its rows
    "reasoning": Column(string(), valid, always=True),
    "finish_reason": Column(string(), always=True),
    "tool_calls": Column(
        list_(struct({"name": string(), "arguments": string()})),
        lambda calls: [{name: valid(text) for name, text in call.items()} for call in calls],
    ),
    "token_ids": Column(list_(int64())),
    "logprobs": Column(list_(list_(_SCORE)), _listed),
    "trajectory": Column(
        struct({**dict.fromkeys(("positions", "token_ids", "steps"), list_(int64())), "logprobs": list_(float64())})
    ),
}
OF_THE_ROW = {
    "prompt_token_ids": Column(list_(int64())),
    "prompt_logprobs": Column(list_(list_(_SCORE)), _listed),
    "answers": Column(string(), json_text),  # a decision's, whose keys differ from row to row
    "response": Column(string(), json_text),  # an OpenAI Batch line's
    "prompt_tokens": Column(int64(), always=True),
    "completion_tokens": Column(int64(), always=True),
    "error": Column(string(), valid, always=True),
    "error_details": Column(
        struct({"code": string(), "line": int64(), "file": string()}),
        lambda error: {
            "code": error.get("code"),
            "line": error.get("line"),
            "file": valid(error.get("file", "")) or None,
        },
    ),
    "row": Column(int64(), always=True),
}


def answer_types(filled: Collection[str], parsed: pyarrow.DataType) -> dict[str, pyarrow.DataType]:
    """The answer's columns in a table whose rows have values for those in `filled`."""

    def types(columns: Mapping[str, Column]) -> dict[str, pyarrow.DataType]:
        kept = {name: column for name, column in columns.items() if column.always or name in filled}
        return {name: parsed if name == "parsed" else column.type for name, column in kept.items()}

    each = types(OF_EACH_ANSWER)
    return each | ({"choices": list_(struct(each))} if "choices" in filled else {}) | types(OF_THE_ROW)


def cells_of(line: dict[str, Any]) -> Cells:
    """The cells for a line that has no copied columns."""
    fields = as_plain(line)

    def cells(values: dict[str, Any], columns: Mapping[str, Column]) -> Cells:
        return {name: column.convert(values[name]) for name, column in columns.items() if values.get(name) is not None}

    def answer(choice: dict[str, Any]) -> Cells:
        is_json = "schema" in line and choice.get("finish_reason") == "stop"
        return cells(choice | {"parsed": choice["text"]} if is_json else choice, OF_EACH_ANSWER)

    error = fields["error"]
    own = fields | (fields["usage"] or {}) | {"error": error and error["message"], "error_details": error}
    choices = {"choices": list(map(answer, fields["choices"]))} if "choices" in fields else {}
    return answer(fields) | choices | cells(own, OF_THE_ROW)
